"""What every backend implements: each kernel's arrays, and the layout of its results.

The fallback defines what a kernel computes. Ops validate first, so a fused kernel may assume:

- No array is empty or 0-d. Ids, lengths and counters are integers of any width, masks are bool,
  and other inputs are floats of any width. The first input is never absent.
- Axis 0 is the batch, except in the ``SHARED`` inputs. ``temperature`` (float32 ``[n]``), ``keys``
  (uint32 ``[n, 2]``) and ``marks`` (uint32 ``[n, words]``) have any number of rows that divides
  the number of positions, and each row serves an equal run of consecutive positions.
- ``stop_ids`` is int64, padded to a multiple of 16; the settings hold the true count.
"""

from collections.abc import Callable, Sequence
from ctypes import Structure
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeAlias

import mlx.core as mx

from .settings import (
    LOGIT_TYPES,
    MARKS_PER_WORD,
    Acceptance,
    Confidence,
    Scoring,
    Selection,
    Step,
)

StreamOrDevice: TypeAlias = "mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None"
# Arrays in the kernel's order, with None for an optional one that is absent.
Inputs: TypeAlias = Sequence[Any]
Layout: TypeAlias = tuple[Sequence[tuple[int, ...]], Sequence[mx.Dtype]]

SHARED = frozenset({"stop_ids", "positions", "suppress_ids"})


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    settings: type[Structure]
    inputs: tuple[str, ...]
    optional: frozenset[str]
    outputs: tuple[str, ...]
    layout: Callable[[Inputs, Any], Layout]
    differentiable: bool


class Backend(Protocol):
    """A fused implementation of every kernel."""

    device: mx.DeviceType

    def unavailable(self) -> str | None:
        """Why the backend cannot run here, or None if it can."""

    def launch(
        self,
        kernel: Kernel,
        inputs: Inputs,
        settings: Structure,
        stream: StreamOrDevice,
        forced: bool,
    ) -> Sequence[mx.array] | None:
        """The kernel's outputs, or None to leave this call to the fallback."""


KERNELS: dict[str, Kernel] = {}


def _kernel(
    settings: type[Structure], inputs: str, outputs: str, *, differentiable: bool = False
) -> Callable[[Callable[[Inputs, Any], Layout]], Kernel]:
    """Declare a kernel by its layout function. A ``?`` marks an optional input."""
    names = tuple(inputs.replace("?", "").split())
    optional = frozenset(name[:-1] for name in inputs.split() if name.endswith("?"))

    def declare(layout: Callable[[Inputs, Any], Layout]) -> Kernel:
        name = layout.__name__
        KERNELS[name] = Kernel(
            name, settings, names, optional, tuple(outputs.split()), layout, differentiable
        )
        return KERNELS[name]

    return declare


@cache
def _promote(first: mx.Dtype, second: mx.Dtype) -> mx.Dtype:
    return mx.result_type(first, second)


def _promoted(dtype: mx.Dtype, array: mx.array | None) -> mx.Dtype:
    """``dtype`` combined with an array's, where an absent one counts as int32."""
    return _promote(dtype, mx.int32 if array is None else array.dtype)


@_kernel(Confidence, "confidence entropy", "fused", differentiable=True)
def commit_confidence(inputs: Inputs, _: Confidence) -> Layout:
    return (inputs[0].shape,), (mx.float32,)


@_kernel(Selection, "failure_rate valid_mask?", "commit_lengths")
def prefix_lengths(inputs: Inputs, _: Selection) -> Layout:
    return (inputs[0].shape[:1],), (mx.int32,)


@_kernel(Selection, "token_ids lengths stop_ids positions?", "commit_lengths")
def stop_lengths(inputs: Inputs, _: Selection) -> Layout:
    _ids, lengths, _stops, positions = inputs
    return (lengths.shape,), (_promoted(lengths.dtype, positions),)


@_kernel(
    Selection, "token_ids failure_rate remaining stop_ids valid_mask? positions?", "commit_lengths"
)
def bounded_lengths(inputs: Inputs, _: Selection) -> Layout:
    remaining, positions = inputs[2], inputs[5]
    return (remaining.shape,), (_promoted(_promoted(mx.int32, remaining), positions),)


_DECISION = "normal_lengths commit_lengths commit_ids jump_rows next_ponder next_stagnation"


def _decision_layout(sampled: mx.array, greedy: mx.array, remaining: mx.array | None) -> Layout:
    canvas = sampled.shape
    rows = canvas[:1]
    length_type = _promoted(mx.int32, remaining)
    return (
        (rows, rows, canvas, rows, rows, rows),
        (length_type, length_type, _promoted(sampled.dtype, greedy), mx.bool_, mx.int32, mx.int32),
    )


@_kernel(
    Selection,
    "sampled_ids greedy_ids normal_failure jump_failure previous_failure ponder stagnation "
    "stop_ids remaining active valid_mask?",
    _DECISION,
)
def select_lengths(inputs: Inputs, _: Selection) -> Layout:
    return _decision_layout(inputs[0], inputs[1], inputs[8])


@_kernel(Selection, "lengths stop_ids jump_rows? token_ids?", "reasons")
def commit_reasons(inputs: Inputs, _: Selection) -> Layout:
    return (inputs[0].shape,), (mx.int32,)


@_kernel(
    Step,
    "sampled_ids greedy_ids sampled_confidence greedy_confidence entropy previous_failure ponder "
    "stagnation stop_ids remaining? active? valid_mask?",
    _DECISION + " reasons next_failure",
    differentiable=True,
)
def commit_step(inputs: Inputs, _: Step) -> Layout:
    shapes, dtypes = _decision_layout(inputs[0], inputs[1], inputs[9])
    return (*shapes, shapes[0], shapes[2]), (*dtypes, mx.int32, mx.float32)


@_kernel(Scoring, "recent_ids suppress_ids", "marks")
def mark_tokens(inputs: Inputs, settings: Scoring) -> Layout:
    return ((inputs[0].shape[0], -(-settings.vocab // MARKS_PER_WORD)),), (mx.uint32,)


@_kernel(Scoring, "logits temperature marks?", "cutoff")
def find_cutoff(inputs: Inputs, _: Scoring) -> Layout:
    return (inputs[0].shape[:-1],), (mx.float32,)


@_kernel(
    Scoring,
    "logits temperature marks? cutoff? keys? token_ids?",
    "sampled_ids sampled_confidence greedy_ids greedy_confidence entropy log_normalizer peak",
    differentiable=True,
)
def token_stats(inputs: Inputs, _: Scoring) -> Layout:
    dtypes = (mx.int32, mx.float32, mx.int32, mx.float32, mx.float32, mx.float32, mx.float32)
    return (inputs[0].shape[:-1],) * 7, dtypes


@_kernel(Scoring, "logits temperature marks? cutoff?", "probabilities", differentiable=True)
def token_probabilities(inputs: Inputs, settings: Scoring) -> Layout:
    return (inputs[0].shape,), (LOGIT_TYPES[settings.output_type],)


@_kernel(Scoring, "logits temperature marks? cutoff?", "margin", differentiable=True)
def top_two_margin(inputs: Inputs, _: Scoring) -> Layout:
    return (inputs[0].shape[:-1],), (mx.float32,)


@_kernel(Acceptance, "scores candidates?", "accepted")
def accept_threshold(inputs: Inputs, _: Acceptance) -> Layout:
    return (inputs[0].shape,), (mx.bool_,)


@_kernel(Acceptance, "scores candidates?", "accepted")
def accept_ranked(inputs: Inputs, _: Acceptance) -> Layout:
    return (inputs[0].shape,), (mx.bool_,)


@_kernel(Acceptance, "token_ids draft_ids stop_ids candidates?", "accepted")
def accept_draft(inputs: Inputs, _: Acceptance) -> Layout:
    return (inputs[0].shape,), (mx.bool_,)
