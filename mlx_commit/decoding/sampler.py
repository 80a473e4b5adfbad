"""The `Sampling` of every batch row, as the options of one launch."""

import random
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from mlx_commit import TokenStats, token_stats, top_two_margin
from mlx_commit.decoding.device import padded_ids

if TYPE_CHECKING:
    from mlx_commit.decoding.settings import Sampling


class Sampler:
    """Draws from what the filters leave, and judges the distribution before them.

    `contexts` has the tokens before each row, or is an array of just the recent ones. It is read
    only for a repetition penalty. `scales` has a factor on each row's two temperatures.
    """

    def __init__(
        self,
        samplings: Sequence["Sampling"],
        contexts: Iterable[Sequence[int]] | mx.array,
        scales: Sequence[float] | None = None,
    ) -> None:
        self._samplings = samplings
        pairs = list(zip(samplings, scales or [1.0] * len(samplings), strict=True))
        self._drawn_at = [each.temperature * scale for each, scale in pairs]
        self._scored_at = [each.scored_at * scale for each, scale in pairs]
        self._edits: dict[str, Any] = {"softcap": samplings[0].softcap}
        suppressed = [each.suppress_ids for each in samplings]
        if any(suppressed):
            shared = suppressed.count(suppressed[0]) == len(suppressed)
            self._edits["suppress_ids"] = suppressed[0] if shared else padded_ids(suppressed)
        if any(each.repetition_penalty for each in samplings):
            if not isinstance(contexts, mx.array):
                rows = zip(samplings, contexts, strict=True)
                contexts = padded_ids([ids[-each.repetition_window :] for each, ids in rows])
            penalties = [each.repetition_penalty or 1.0 for each in samplings]
            self._edits |= {"recent_ids": contexts, "repetition_penalty": by_row(penalties)}

    def stats(self, logits: mx.array, generators: Iterable[random.Random]) -> TokenStats:
        """`generators` has each row's source of randomness. A greedy row takes nothing from it."""
        options = self._edits | {"temperature": by_row(self._drawn_at)}
        if [temperature or 1.0 for temperature in self._drawn_at] != self._scored_at:
            options["score_temperature"] = by_row(self._scored_at)
        # No filter removes the best token, so greedy rows need none.
        if any(self._drawn_at):
            keys = [
                [source.getrandbits(32), source.getrandbits(32)] if temperature else [0, 0]
                for temperature, source in zip(self._drawn_at, generators, strict=True)
            ]
            vocab = logits.shape[-1]
            options |= {
                "key": mx.array(keys, mx.uint32),
                "top_k": by_row([min(each.top_k or 0, vocab) for each in self._samplings]),
                "top_p": by_row([each.top_p or 1.0 for each in self._samplings]),
                "min_p": by_row([each.min_p or 0.0 for each in self._samplings]),
            }
        return token_stats(logits, score_unfiltered=True, **options)

    def margin(self, logits: mx.array) -> mx.array:
        return top_two_margin(logits, temperature=by_row(self._scored_at), **self._edits)


def by_row(values: list[Any]) -> Any:
    """One number if the rows agree, and otherwise an array with each row's."""
    return values[0] if values.count(values[0]) == len(values) else mx.array(values)
