"""The samplers of LLaDA, Dream, Fast-dLLM and SDAR, each as a few settings of `decode_blocks`.

Each takes a `MaskedModel`, its mask id, a list of prompts and a `Stopping`.
"""

import mlx.core as mx

from mlx_commit import Factor, Threshold
from mlx_commit.decoding import (
    Blocks,
    Sampling,
    Stopping,
    decode_blocks,
    even_share,
    masked_block_model,
)


def llada(model, mask, prompts, stopping, *, width, steps, temperature=0.0, end_confidence=1.0):
    """The surest few in each step. It samples at a temperature, but judges at 1."""
    blocks = Blocks(
        width, mask_id=mask, steps=steps, tokens=even_share, end_confidence=end_confidence
    )
    sampling = Sampling(temperature)
    model = masked_block_model(model, later_mask_id=mask)
    return decode_blocks(model, prompts, blocks, stopping, sampling=sampling)


def dream(
    model, mask, prompts, stopping, *, steps, temperature=0.0, rank_by="entropy", end_time=1e-3
):
    """One block. As time falls from 1 to `end_time`, the share of open positions falls with it.

    Unlike the others, it judges at the temperature of its draws.
    """

    def tokens(at):
        now, then = (1 - (1 - end_time) * step / at.steps for step in (at.step, at.step + 1))
        return int(at.open * (1 - then / now))

    def shifted(token_ids, positions):  # Each position predicts the token after it.
        return model(token_ids, tuple(max(position - 1, 0) for position in positions))

    blocks = Blocks(stopping.max_tokens, mask_id=mask, steps=steps, tokens=tokens, rank_by=rank_by)
    sampling = Sampling(temperature, score_temperature=temperature or None)
    return decode_blocks(masked_block_model(shifted), prompts, blocks, stopping, sampling=sampling)


def fast_dllm(model, mask, prompts, stopping, *, width, threshold=0.9, factor=None):
    """All that pass a threshold, or as many as the factor rule of its paper allows."""
    rule = Threshold(threshold) if factor is None else Factor(factor)
    model = masked_block_model(model, later_mask_id=mask)
    return decode_blocks(model, prompts, Blocks(width, mask_id=mask), stopping, commit=rule)


def sdar(model, mask, prompts, stopping, *, width, steps, threshold=0.9):
    """All above a threshold, and never fewer than an even share. It sees no later block.

    Its blocks are counted from the start of the sequence, so the prompt's end shares the first.
    """
    blocks = Blocks(
        width, mask_id=mask, steps=steps, tokens=even_share, min_width=width, aligned=True
    )
    rule = Threshold(threshold, strict=True, at_least_one=False)
    return decode_blocks(masked_block_model(model), prompts, blocks, stopping, commit=rule)


if __name__ == "__main__":
    SENTENCE, MASK = b"> Blocks fill in any order", 0

    def speller(token_ids, positions, ahead=0):
        """A toy that is sure of vowels, and of any letter that follows a known one."""
        places = [position + ahead for position in positions]
        text = SENTENCE.ljust(32)  # SDAR's last block reaches past the end.
        sure = [text[i] in b"aeiou" or token_ids[i - 1] != MASK for i in places]
        is_right = mx.arange(128) == mx.array([[text[i]] for i in places])
        return is_right * mx.where(mx.array(sure), 12.0, 4.0)[:, None]

    task = MASK, [SENTENCE[:2]], Stopping(len(SENTENCE) - 2)
    for name, decoding in {
        "LLaDA": llada(speller, *task, width=8, steps=4),
        "Dream": dream(lambda *inputs: speller(*inputs, ahead=1), *task, steps=6),
        "Fast-dLLM": fast_dllm(speller, *task, width=8),
        "SDAR": sdar(speller, *task, width=8, steps=4),
    }.items():
        result = decoding.finish().result
        print(f"{name:10} {result.forward_passes:2} passes: {bytes(result.token_ids).decode()}")
