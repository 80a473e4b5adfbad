"""How many tokens a pass of the target gives in the hosts' speculative loops, patched and not."""

from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlx_commit import patch
from mlx_commit.decoding import Sampling

drafting = pytest.importorskip("bench.drafting")
dflash = pytest.importorskip("mlx_vlm.speculative.dflash")
ar = pytest.importorskip("mlx_vlm.generate.ar")
vlm_speculation = pytest.importorskip("mlx_commit.integrations.patching.vlm.speculation")

pytestmark = pytest.mark.models

STORY = (
    "Once upon a time, in a village by the sea, there lived a lighthouse keeper named Tom. Every "
    "night he climbed the stairs to light the lamp, and every morning he wrote down the ships that "
    "had passed. One winter a storm broke the great glass, and the village had no money to mend "
    "it. So Tom asked each family for a candle, and they stood on the cliff until the boats came."
)


def test_mlx_lm(run):
    sampling = Sampling(1.0)
    with patch("mlx_lm") as applied:
        ours = drafting.answers(drafting.through_mlx_lm, sampling)
    assert "mlx_lm.generate.speculative_generate_step" in applied.served
    theirs = drafting.replayed_by_mlx_lm(ours, sampling)
    gain, error = drafting.gain(ours, theirs)
    run.note("tokens a pass, unpatched mlx-lm", drafting.tokens_a_pass(theirs), "")
    run.judge("tokens a pass, patched mlx-lm over unpatched", gain)
    run.note("its standard error", error)


def test_mlx_vlms_dflash_rounds(run):
    """No DFlash drafter is small enough. Both models read one text, and their logits stand in."""
    large, small = drafting.models()
    ids, count = mx.array([large.tokenizer.encode(STORY)]), drafting.DRAFTS
    logits, draft_logits = large.module(ids), small.module(ids)
    starts = [*range(ids.size - count)] * 3

    def tokens_a_pass():
        sampler = ar._PositionedTargetSampler(temperature=1.0, top_p=1.0, seed=0)
        rounds = vlm_speculation.start_lone_rounds(
            SimpleNamespace, sampler=sampler, draft_kind="dflash"
        )
        sampler, tokens = rounds.sampler, 0
        for number, start in enumerate(starts):
            draw, place = sampler, [number * (count + 1)]
            if hasattr(sampler, "sample_target"):
                draw = dflash._PositionedDraftSampler(sampler, row_ids=[0], positions=place)
            drafts = draw(draft_logits[:, start : start + count])
            seen = logits[:, start : start + count + 1]
            _, (kept,) = dflash._sample_dflash_target_walk(
                seen, drafts, sampler, [count + 1], row_ids=[0], base_positions=place
            )
            tokens += len(kept)
        return tokens / len(starts)

    theirs = tokens_a_pass()
    with patch("mlx_vlm.sampling") as applied:
        ours = tokens_a_pass()
    assert applied.served.total() == len(starts)
    run.note("tokens a pass, unpatched mlx-vlm", theirs, "")
    run.judge("tokens a pass, patched mlx-vlm over unpatched", ours / theirs)
