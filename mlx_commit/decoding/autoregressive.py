"""Decoding of causal models: token by token, or several at a time by checking a draft."""

import random
from collections.abc import Iterator, Sequence

import mlx.core as mx

from mlx_commit import DraftMatch, Proposal
from mlx_commit.decoding.protocols import CausalModel, Drafter
from mlx_commit.decoding.results import Decoding, Step
from mlx_commit.decoding.rows import Row, check_logits, read_back
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping


def decode_tokens(
    model: CausalModel,
    prompt: Sequence[int],
    stopping: Stopping,
    *,
    sampling: Sampling = GREEDY,
    drafter: Drafter | None = None,
) -> Decoding:
    """Continue `prompt`, which for an encoder-decoder model holds the decoder's start tokens.

    With a `drafter`, each pass also checks its guess and commits the part that the model would
    have produced anyway. The tokens are the same with or without one, sampled ones too.
    """
    if len(prompt) == 0:
        raise ValueError("the prompt is empty; a causal model needs at least one start token")
    return Decoding(_steps(model, Row(0, prompt, stopping), sampling, drafter))


def _steps(
    model: CausalModel, row: Row, sampling: Sampling, drafter: Drafter | None
) -> Iterator[Step]:
    seed = sampling.pick_seed()
    while not row.stop_reason:
        context = row.context
        draft = tuple(drafter(context))[: row.remaining - 1] if drafter else ()
        count = len(draft) + 1
        logits = model(context + draft, count)
        check_logits(logits, count)

        # Each position is a batch row with its own history and its own key, so that it draws
        # the same token whichever pass it falls in.
        contexts = [context + draft[:offset] for offset in range(count)]
        generators = [random.Random(f"{seed} {len(before)}") for before in contexts]
        stats = sampling.stats(logits, contexts, generators)
        token_ids, confidence = stats.sampled_ids[None], stats.sampled_confidence[None]
        accepted = mx.array(True)
        if draft:
            rule = DraftMatch(row.stopping.stop_token_ids, max_length=row.remaining)
            match = rule(Proposal(token_ids=token_ids, draft_ids=mx.array([[*draft, -1]])))
            accepted = match & (mx.cumsum(mx.isnan(confidence), axis=-1) == 0)

        (guesses,) = read_back(token_ids, confidence, stats.entropy[None], accepted)
        row.check_usable(guesses)
        length = sum(guess.accepted for guess in guesses)
        yield row.commit(guesses, length, "draft" if draft else "next")
