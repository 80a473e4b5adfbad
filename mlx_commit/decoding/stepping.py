"""The stepping core of the batched loops: rows join, take passes together, and leave."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, Generic, NamedTuple, TypeVar

from mlx_commit.decoding.checks import one_per_row, require_function, require_type
from mlx_commit.decoding.deciders import Commit, commit_for_row
from mlx_commit.decoding.device import Clock, wired_memory
from mlx_commit.decoding.results import Decoding, Result, Step
from mlx_commit.decoding.rows import Row
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping


class RowSettings(NamedTuple):
    stopping: Stopping
    sampling: Sampling
    commit: Commit | None
    seed: int


class BatchRow(Row):
    """A row whose randomness comes from its prompt and its seed, never from its batch."""

    def __init__(self, index: int, prompt: Sequence[int], settings: RowSettings) -> None:
        super().__init__(index, prompt, settings.stopping, settings.sampling)
        self.context = self.prompt
        self.generator = random.Random(f"{settings.seed} {self.prompt}")

    def noise(self, vocab_size: int, count: int) -> list[int]:
        return self.generator.choices(range(vocab_size), k=count)


RowKind = TypeVar("RowKind", bound=BatchRow)


class Loop(ABC, Generic[RowKind]):
    """What tells one batched loop from another: its rows, and what a pass does with them."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.clock = Clock()

    @abstractmethod
    def new_row(self, index: int, prompt: Sequence[int], settings: RowSettings) -> RowKind: ...

    @abstractmethod
    def run_pass(self, rows: list[RowKind]) -> Iterator[Step]:
        """Call the model once, and advance each row that is not cancelled before its turn."""


class BatchDecoding(Decoding):
    """A decode of several rows. More can join, and any can leave, between two steps."""

    def __init__(
        self,
        loop: Loop[Any],
        prompts: Sequence[Sequence[int]],
        stopping: Stopping | Sequence[Stopping],
        sampling: Sampling | Sequence[Sampling],
        commit: Commit | Sequence[Commit | None] | None,
        seeds: Sequence[int] | None,
    ) -> None:
        self._loop = loop
        self._rows: dict[int, BatchRow] = {}
        super().__init__(_steps(loop, self._rows), 0, loop.clock)
        given = {"stopping": stopping, "sampling": sampling, "commit": commit}
        self._shared: dict[str, Any] = {"stopping": None, "sampling": GREEDY, "commit": None}
        self._shared |= {name: x for name, x in given.items() if not isinstance(x, list | tuple)}

        if not hasattr(prompts, "__len__"):
            raise ValueError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        count = len(prompts)
        if seeds is None and isinstance(sampling, Sampling):
            seeds = [sampling.pick_seed()] * count
        elif seeds is not None and not hasattr(seeds, "__len__"):
            raise ValueError(f"seeds must be a list with one for each prompt, not {seeds!r}")
        columns = [one_per_row(f"values of {name}", x, count) for name, x in given.items()]
        columns.append(one_per_row("seeds", None if seeds is None else list(seeds), count))
        for place, (prompt, ends, draws, decides, seed) in enumerate(
            zip(prompts, *columns, strict=True)
        ):
            self._add(prompt, ends, draws, commit_for_row(decides, place, count), seed)

    def admit(
        self,
        prompt: Sequence[int],
        stopping: Stopping | None = None,
        *,
        commit: Commit | None = None,
        sampling: Sampling | None = None,
        seed: int | None = None,
    ) -> int:
        """Add a row from the next pass on, also after the others have ended. Returns its index.

        A setting that is left out is the one that the loop was given for all rows.
        """
        if self._failure is not None:
            raise self._failure
        shared = self._shared
        commit = commit_for_row(shared["commit"] if commit is None else commit, 0, 1)
        stopping, sampling = stopping or shared["stopping"], sampling or shared["sampling"]
        return self._add(prompt, stopping, sampling, commit, seed)

    def cancel(self, row: int) -> None:
        """End a row now, with the stop reason `cancelled`. One that has ended stays as it is."""
        if row not in range(len(self.results)):
            raise ValueError(f"there is no row {row!r} among the {len(self.results)} rows")
        if not self.results[row].stop_reason:
            self.results[row].cancelled = True
            self._rows[row].stop_reason = "cancelled"

    def __next__(self) -> Step:
        try:
            return super().__next__()
        except StopIteration:
            self._steps = _steps(self._loop, self._rows)  # for the rows that may yet be admitted
            raise

    def _add(self, prompt: Any, stopping: Any, sampling: Any, commit: Any, seed: Any) -> int:
        require_function("model", self._loop.model)
        require_type("stopping", stopping, Stopping)
        require_type("sampling", sampling, Sampling)
        if not isinstance(seed, Integral | None):
            raise ValueError(f"a seed must be an integer, not {seed!r}")
        seed = sampling.pick_seed() if seed is None else seed
        index = len(self.results)
        row = self._loop.new_row(index, prompt, RowSettings(stopping, sampling, commit, seed))
        other = next((each for each in self._rows.values() if not each.stop_reason), row)
        if other.sampling.softcap != row.sampling.softcap:
            raise ValueError("softcap belongs to the model, and must be the same in every row")
        self._rows[index] = row
        self.results.append(Result())
        return index


def _steps(loop: Loop[Any], rows: dict[int, BatchRow]) -> Iterator[Step]:
    with wired_memory:
        while True:
            for index in [index for index, row in rows.items() if row.stop_reason]:
                del rows[index]
            if not rows:
                return
            yield from loop.run_pass(list(rows.values()))
