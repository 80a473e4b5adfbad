"""The stepping core of every loop: rows join, take passes together, fail alone, and leave."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, Self, TypeVar

from mlx_commit.decoding.checks import checked_ids, one_per_row, require_function, require_type
from mlx_commit.decoding.device import Clock, wired_memory
from mlx_commit.decoding.loops.decision import Commit, commit_for_row
from mlx_commit.decoding.loops.rows import Row, RowSettings
from mlx_commit.decoding.results import DecodeError, DecodeInterrupt, Result, Results, Step
from mlx_commit.decoding.sampler.passes import PassSampler
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping

RowKind = TypeVar("RowKind", bound=Row)
Advance = Callable[[int, RowKind], Step]
"""Takes a row and its place in the pass one step further."""


class Loop(ABC, Generic[RowKind]):
    """The unfinished rows and their passes. A subclass says what a pass shows the model."""

    def __init__(self, model: Any, mask_id: int | None = None) -> None:
        self.model = model
        self.clock = Clock()
        self.sampler = PassSampler(mask_id)
        self.edits_logits = mask_id is not None
        self.rows: dict[int, RowKind] = {}
        self.errors: dict[int, DecodeError] = {}
        self._has_changed = False

    @abstractmethod
    def new_row(self, index: int, settings: RowSettings) -> RowKind: ...

    @abstractmethod
    def regroup(self, rows: list[RowKind]) -> None:
        """Rows have come or gone since the last pass. With none left, keep nothing."""

    @abstractmethod
    def run_pass(self, rows: list[RowKind]) -> Advance[RowKind]:
        """Call the model once, and read back what the rows need to advance."""

    def add(self, index: int, settings: RowSettings) -> None:
        row = self.new_row(index, settings)
        row.join(self.sampler, self.edits_logits)
        self.rows[index], self._has_changed = row, True

    def drop(self, index: int) -> None:
        if (row := self.rows.pop(index, None)) is not None:
            self.sampler.remove(row.slot)
            self._has_changed = True
            if forget := getattr(self.model, "forget_row", None):
                forget(index)
            if not self.rows:
                self.regroup([])

    def steps(self) -> Generator[Step, None, None]:
        """Whole passes, until no row is left or one has failed."""
        if not self.rows or self.errors:
            return
        with wired_memory:
            while self.rows and not self.errors:
                yield from self._one_pass(list(self.rows.values()))

    def _one_pass(self, rows: list[RowKind]) -> Generator[Step, None, None]:
        if self._has_changed:
            self._has_changed = False
            self.regroup(rows)
        advance = self.run_pass(rows)
        problems = [self.sampler.problem(row.slot) for row in rows]
        for place, row in enumerate(rows):
            if row.index not in self.rows:  # It was cancelled before its turn.
                continue
            try:
                if problems[place]:
                    raise row.error(problems[place])
                step = advance(place, row)
            except Exception as error:  # A request may bring code of its own, such as a rule.
                self._fail(row, error)
                continue
            if step.stop_reason:
                self.drop(row.index)
            yield step

    def _fail(self, row: RowKind, error: Exception) -> None:
        failure = error if isinstance(error, DecodeError) else row.error(repr(error))
        if failure is not error:
            failure.__cause__ = error
        self.errors[row.index] = failure
        self.drop(row.index)


class Decoding:
    """A decode that advances as it is iterated, and keeps each row's steps until it is released."""

    def __init__(
        self,
        loop: Loop[Any],
        prompts: Sequence[Sequence[int]],
        stopping: Stopping | Sequence[Stopping],
        sampling: Sampling | Sequence[Sampling],
        commit: Commit | Sequence[Commit | None] | None = None,
    ) -> None:
        self._loop, self._steps = loop, loop.steps()
        self._results: dict[int, Result] = {}
        self._listed: Results | None = Results()
        self._admitted = 0
        self._failure: Exception | None = None
        given = {"stopping": stopping, "sampling": sampling, "commit": commit}
        self._shared: dict[str, Any] = {"stopping": None, "sampling": GREEDY, "commit": None}
        self._shared |= {name: x for name, x in given.items() if not isinstance(x, list | tuple)}

        if not hasattr(prompts, "__len__"):
            raise ValueError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        count = len(prompts)
        columns = [one_per_row(f"values of {name}", x, count) for name, x in given.items()]
        for place, (prompt, ends, draws, decides) in enumerate(zip(prompts, *columns, strict=True)):
            self._add(prompt, ends, draws, commit_for_row(decides, place, count))

    @property
    def results(self) -> Results:
        """One for each row that has not been released, in order. `results[row]` is that row's."""
        if self._listed is None:
            self._listed = Results(self._results.values())
        return self._listed

    @property
    def result(self) -> Result:
        """The first of `results`."""
        for result in self._results.values():
            return result
        raise IndexError("there is no result: every row has been released, or none was admitted")

    @property
    def model_seconds(self) -> float:
        """The time spent calling the model and waiting for the device, which runs our ops too."""
        return self._loop.clock.seconds

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        if self._failure is not None:
            raise self._failure
        try:
            step = next(self._steps, None)
            if step is not None:
                self._results[step.row].steps.append(step)
        except Exception as error:  # The model has failed, and so have all the rows.
            self._failure = error
            raise
        except KeyboardInterrupt as interrupt:
            if (row := next(iter(self._loop.rows.values()), None)) is not None:
                self._failure = row.error("the decode was interrupted; start a new one")
                self._failure.results = self.results
            raise DecodeInterrupt(self.results) from interrupt
        if step is None or not self._loop.rows:
            self._rest()
        if step is not None:
            return step
        if (failure := next(iter(self._loop.errors.values()), None)) is not None:
            failure.results = self.results
            raise failure
        raise StopIteration

    def finish(self) -> Self:
        """Run the remaining steps. A failed row raises again until it is cancelled."""
        for _ in self:
            pass
        return self

    def cancel(self, row: int) -> None:
        """End a row now, with the stop reason `cancelled`. One that has ended stays as it is."""
        if row in range(self._admitted) and row not in self._results:
            return  # A client may leave just as its answer is released.
        if not (result := self._result_of(row)).stop_reason:
            result.cancelled = True
            self._loop.errors.pop(row, None)
            self._loop.drop(row)
            if not self._loop.rows:
                self._rest()

    def release(self, row: int) -> Result:
        """The result of a row that has ended or been cancelled. The decode then forgets the row."""
        if not self._result_of(row).stop_reason:
            raise ValueError(f"row {row} has not ended; cancel it first")
        self._listed = None
        return self._results.pop(row)

    def _result_of(self, row: int) -> Result:
        if row not in range(self._admitted):
            raise ValueError(f"there is no row {row!r} among the {self._admitted} rows")
        if row not in self._results:
            raise ValueError(f"row {row} has been released")
        return self._results[row]

    def _rest(self) -> None:
        """Let go of the last pass and of the wired memory, until there is work again."""
        self._steps.close()
        self._steps = self._loop.steps()

    def _add(self, prompt: Any, stopping: Any, sampling: Any, commit: Any) -> int:
        require_function("model", self._loop.model)
        require_type("stopping", stopping, Stopping)
        require_type("sampling", sampling, Sampling)
        row = self._admitted
        self._loop.add(
            row, RowSettings(checked_ids("a prompt", prompt), stopping, sampling, commit)
        )
        self._admitted += 1
        self._results[row] = Result(row=row)
        if self._listed is not None:
            self._listed.append(self._results[row])
        return row


class BatchDecoding(Decoding):
    """A decode that more rows can join, between any two steps."""

    def admit(
        self,
        prompt: Sequence[int],
        stopping: Stopping | None = None,
        *,
        commit: Commit | None = None,
        sampling: Sampling | None = None,
    ) -> int:
        """Add a row from the next pass on, also after the others have ended. Returns its number.

        A setting that is left out is the one that the loop was given for all rows.
        """
        if self._failure is not None:
            raise self._failure
        shared = self._shared
        commit = commit_for_row(shared["commit"] if commit is None else commit, 0, 1)
        stopping, sampling = stopping or shared["stopping"], sampling or shared["sampling"]
        return self._add(prompt, stopping, sampling, commit)
