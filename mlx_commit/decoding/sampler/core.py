"""The rows of a sampler, which an engine and our own loops each reach in their own way."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
from mlx.utils import tree_map

from mlx_commit.contract.constants import INT32_MAX
from mlx_commit.decoding.checks import checked_ids
from mlx_commit.decoding.sampler.batch import Batch
from mlx_commit.decoding.sampler.history import History
from mlx_commit.decoding.sampler.requests import Request
from mlx_commit.decoding.settings import Sampling

Drawn = TypeVar("Drawn")


class _Arrangement(NamedTuple):
    rows: tuple[int, ...]
    batch: Batch
    wide: Batch | None  # the rows for which `batch` holds stand-ins
    places: list[int]  # where those are


class SamplerCore:
    """Keeps each row's settings, history, randomness and grammar. No row may draw `mask_id`."""

    def __init__(self, mask_id: int | None = None) -> None:
        self._mask_id = mask_id
        self._numbers = itertools.count()
        self._requests: dict[int, Request] = {}
        self._history, self._wide_history = History(), History()
        self._last: _Arrangement | None = None
        self._vocab = INT32_MAX + 1  # until logits have come

    @property
    def rows(self) -> list[int]:
        """The rows' numbers, in the order in which they were added."""
        return list(self._requests)

    def remove(self, row: int) -> None:
        request = self._request(row)
        del self._requests[row]
        self._history.remove(request.stand_in or request)
        if request.stand_in:
            self._wide_history.remove(request)
        self._last = None

    def append(self, row: int, token_ids: Sequence[int]) -> int:
        """Add tokens to a row's output, as far as its grammar allows. Returns how many it took."""
        request, taken = self._request(row), checked_ids("token_ids", token_ids)
        if parser := request.parser:
            taken = tuple(itertools.takewhile(parser.take, taken))
        if request.has_history:
            request.unsent += taken
            request.most_tokens += len(taken)
        return len(taken)

    def is_complete(self, row: int) -> bool:
        """Whether the row has a grammar, and has written all that it allows."""
        parser = self._request(row).parser
        return parser is not None and parser.is_complete

    def problem(self, row: int) -> str:
        """Why a row can draw nothing, if its request is at fault. Otherwise an empty string."""
        request = self._request(row)
        return (request.parser and request.parser.problem) or request.misfit(self._vocab)

    def _check_softcap(self, sampling: Sampling) -> None:
        other = next(iter(self._requests.values()), None)
        if other and sampling.softcap != other.sampling.softcap:
            raise ValueError(
                "softcap belongs to the model, and must be the same in every row: "
                f"{other.sampling.softcap}, not {sampling.softcap}"
            )

    def _add(self, request: Request) -> int:
        row = next(self._numbers)
        self._requests[row] = request
        self._history.add(request.stand_in or request)
        if request.stand_in:
            self._wide_history.add(request)
        return row

    def _request(self, row: int) -> Request:
        if row not in self._requests:
            raise ValueError(f"there is no row {row!r} in the sampler")
        return self._requests[row]

    def _know_vocab(self, logits: mx.array) -> None:
        if logits.shape[-1] != self._vocab:
            self._vocab, self._last = logits.shape[-1], None

    def _run(self, rows: tuple[int, ...], step: Callable[..., Drawn], *by_row: Any) -> Drawn:
        """`step(batch, *by_row)`, where each array or list in `by_row` has an entry for each row.

        Rows with long lists take the step again on their own, in place of their stand-ins.
        """
        _, batch, wide, places = self._arranged(rows)
        try:
            drawn = step(batch, *by_row)
        finally:
            self._history.queue()
        if wide is None:
            return drawn
        index = mx.array(places)

        def share(whole: Any) -> Any:
            if isinstance(whole, mx.array):
                return whole[index] if whole.size else whole[: len(places)]
            return whole and [whole[place] for place in places]

        def merge(whole: Any, part: Any) -> Any:
            if whole is not None and whole.size:
                whole = mx.array(whole)
                whole[index] = part
            return whole

        merged: Drawn = tree_map(merge, drawn, step(wide, *map(share, by_row)))
        self._wide_history.queue()
        return merged

    def _arranged(self, rows: tuple[int, ...]) -> _Arrangement:
        if self._last is None or self._last.rows != rows:
            requests, shared = [self._requests[row] for row in rows], (self._mask_id, self._vocab)
            places = [place for place, request in enumerate(requests) if request.stand_in]
            batch = Batch([x.stand_in or x for x in requests], self._history, *shared)
            wide = [requests[place] for place in places]
            apart = Batch(wide, self._wide_history, *shared) if wide else None
            self._last = _Arrangement(rows, batch, apart, places)
        return self._last
