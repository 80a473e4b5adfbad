"""Share a memory budget among a model's tensors."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from mlx_commit.files import DOCUMENT_VERSION, read_document, write_document

from .checkpoint import FLOAT_DTYPES, TensorHeader, refuse_quantized
from .defaults import BIT_WIDTHS, GROUP_SIZE
from .importance import TensorImportance
from .quantization import quantization_options
from .sizes import format_size
from .tensor_names import is_expert_stack, is_router, module_key, stored_keys

# A tensor whose score is higher by 0.2 is kept one step of precision ahead.
_STEPS_PER_SCORE = 5.0
_STEPS = (*BIT_WIDTHS, None)


@dataclasses.dataclass(frozen=True)
class PrecisionPlan:
    """The bits of each module's weight, or None to leave it as stored.

    A plan is a `quant_predicate` for `mlx_lm.convert`. `nbytes` is the size of all the
    model's tensors once it is applied. It raises on a module that it has no entry for.

    Its file is at most 16 MiB of JSON, in which `null` leaves a weight as stored:
    `{"version": 1, "nbytes": ..., "bits": {"layers.0.mlp.up_proj": 8, ...}}`.
    """

    bits: Mapping[str, int | None]
    nbytes: int

    def __call__(self, path: str, module: Any) -> bool | dict[str, Any]:
        if not hasattr(module, "to_quantized"):
            return False
        # Passing over a module that the plan does not know would break the budget unseen.
        key = next((key for key in stored_keys(path) if key in self.bits), None)
        if key is None:
            raise ValueError(
                f"The plan has no entry for {path}. It was made for another model, "
                "or this model's tensors are renamed on loading."
            )
        bits = self.bits[key]
        return bits is not None and quantization_options(bits)

    def bits_of(self, tensor: TensorHeader) -> int | None:
        return self.bits.get(module_key(tensor.name))

    def to_dict(self) -> dict[str, Any]:
        return {"version": DOCUMENT_VERSION, "nbytes": self.nbytes, "bits": dict(self.bits)}

    def save(self, path: str | Path) -> None:
        write_document(path, self.to_dict())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls(*read_document(path, "precision plan", ("nbytes", "bits"), _checked_fields))


def plan_precision(ranking: Sequence[TensorImportance], budget: int) -> PrecisionPlan:
    """The plan for `budget` bytes, in which no weight has fewer bits than a less important one.

    All weights start at 2 bits and rise while the budget lasts. Keeping them in order may leave
    some bytes unspent. The experts of a layer share their bits. Norms, biases, convolutions, expert
    routers and rows that are not a multiple of 64 long stay as stored.
    """
    headers = [entry.tensor for entry in ranking]
    spare = budget - _smallest_plan(headers, budget).nbytes
    # The experts of a layer are loaded into one module, so they move together.
    modules: dict[str, list[TensorImportance]] = {}
    quantizable = _quantizable(headers)
    for entry in ranking:
        if entry.tensor.name in quantizable:
            modules.setdefault(module_key(entry.tensor.name), []).append(entry)
    scores = {key: statistics.mean(e.score for e in entries) for key, entries in modules.items()}
    upgrades = sorted(
        ((key, step) for key in modules for step in range(1, len(_STEPS))),
        key=lambda upgrade: upgrade[1] - _STEPS_PER_SCORE * scores[upgrade[0]],
    )

    steps = dict.fromkeys(modules, 0)
    refused_score = [-1.0] * len(_STEPS)  # By step: the best score that could not afford it.
    for key, step in upgrades:
        if steps[key] != step - 1 or scores[key] < max(refused_score[: step + 1]):
            continue
        cost = sum(
            stored_bytes(e.tensor, _STEPS[step]) - stored_bytes(e.tensor, _STEPS[step - 1])
            for e in modules[key]
        )
        if cost <= spare:
            steps[key], spare = step, spare - cost
        else:
            refused_score[step] = scores[key]
    return _make_plan(headers, {key: _STEPS[step] for key, step in steps.items()})


def uniform_plan(headers: Sequence[TensorHeader], bits: int | None) -> PrecisionPlan:
    """The plan that gives every weight the same bits."""
    return _make_plan(headers, {module_key(name): bits for name in _quantizable(headers)})


def widest_uniform_bits(headers: Sequence[TensorHeader], budget: int) -> int | None:
    """The most bits that every weight can have within `budget`; None if the model fits as it is."""
    _smallest_plan(headers, budget)
    return next(bits for bits in _STEPS[::-1] if uniform_plan(headers, bits).nbytes <= budget)


def stored_bytes(tensor: TensorHeader, bits: int | None) -> int:
    """A tensor's bytes at `bits`, with a scale and a bias of its own dtype for each group."""
    if bits is None:
        return tensor.nbytes
    return tensor.size * bits // 8 + 2 * tensor.nbytes // GROUP_SIZE


def _quantizable(headers: Sequence[TensorHeader]) -> set[str]:
    """The names of the tensors that can be quantised."""
    shapes = {module_key(header.name): header.shape for header in headers}

    def row_length(tensor: TensorHeader) -> int:
        # Llama 4 and Qwen3-VL store fused experts transposed, with the doubled axis last.
        experts = module_key(tensor.name).rpartition(".")[0]
        gate_up, down = (shapes.get(f"{experts}.{n}", ()) for n in ("gate_up_proj", "down_proj"))
        is_transposed = len(gate_up) == len(down) == 3 and gate_up[2] == 2 * down[1]
        return tensor.shape[-2 if is_transposed else -1]

    return {
        tensor.name
        for tensor in headers
        if _is_matrix(tensor)
        and tensor.dtype in FLOAT_DTYPES
        and row_length(tensor) % GROUP_SIZE == 0
        and not is_router(tensor.name)
    }


def _is_matrix(tensor: TensorHeader) -> bool:
    # Other tensors of three or more axes are convolutions, which MLX does not quantise.
    if len(tensor.shape) == 3:
        return is_expert_stack(tensor.name)
    return len(tensor.shape) == 2 and tensor.name.endswith(".weight")


def _make_plan(headers: Sequence[TensorHeader], chosen: Mapping[str, int | None]) -> PrecisionPlan:
    known = [
        h for h in headers if _is_matrix(h) or (len(h.shape) > 1 and h.name.endswith(".weight"))
    ]
    bits = {key: chosen.get(key) for key in sorted(module_key(h.name) for h in known)}
    quantizable = _quantizable(headers)
    nbytes = sum(
        stored_bytes(h, bits[module_key(h.name)] if h.name in quantizable else None)
        for h in headers
    )
    return PrecisionPlan(bits, nbytes)


def _smallest_plan(headers: Sequence[TensorHeader], budget: int) -> PrecisionPlan:
    refuse_quantized(headers, "plan precision")
    plan = uniform_plan(headers, BIT_WIDTHS[0])
    if plan.nbytes > budget:
        raise ValueError(
            f"A budget of {format_size(budget)} cannot be met: at {BIT_WIDTHS[0]} bits the model "
            f"takes {plan.nbytes} bytes. Allow at least {format_size(plan.nbytes)}."
        )
    return plan


def _checked_fields(bits: Any = None, nbytes: Any = None) -> tuple[dict[str, int | None], int]:
    if type(nbytes) is not int or not isinstance(bits, dict):
        raise ValueError("it needs an integer 'nbytes' and an object 'bits'.")
    for key, width in bits.items():
        if width is not None and (type(width) is not int or width not in BIT_WIDTHS):
            raise ValueError(f"{key!r} has {width!r} bits. Use one of {BIT_WIDTHS}, or null.")
    return bits, nbytes
