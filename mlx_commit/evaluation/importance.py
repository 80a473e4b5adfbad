"""Rank a checkpoint's tensors by how much their precision is likely to matter."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import mlx.core as mx

from .checkpoint import FLOAT_DTYPES, TensorHeader, read_headers, read_tensors, refuse_quantized
from .defaults import GROUP_SIZE
from .progress import progress_bar
from .tensor_names import TensorKind, kind_of, layer_of

TYPE_SCORES: dict[TensorKind, float] = {
    "embedding": 1.0,
    "head": 1.0,
    "attention": 0.85,
    "norm": 0.7,
    "mlp": 0.55,
    "other": 0.5,
}
UNMEASURED_SENSITIVITY = 0.5


@dataclasses.dataclass(frozen=True)
class TensorImportance:
    """A tensor's five factors, each in [0, 1]."""

    tensor: TensorHeader
    kind: TensorKind
    layer: int | None
    type: float
    position: float
    access: float
    sensitivity: float
    smallness: float

    @property
    def score(self) -> float:
        return (
            0.30 * self.type
            + 0.25 * self.position
            + 0.20 * self.access
            + 0.15 * self.sensitivity
            + 0.10 * self.smallness
        )


def rank_tensors(
    model: str | Path, *, measure: bool = False, progress: bool = False
) -> list[TensorImportance]:
    """The tensors of a file, folder or hub model, most important first.

    Only the headers are read, unless `measure` asks for each tensor's sensitivity. The score
    is a weighted sum of five factors in [0, 1]:

    - 0.30 type, told from the name: embeddings and head 1, attention 0.85, norms 0.7, MLP 0.55,
      and anything else 0.5.
    - 0.25 position: 1 outside the layers, from 1 towards 0.8 over up to three layers at each end
      of a stack, and further in from 0.6 to 0.5 at its centre.
    - 0.20 access: 1 for embeddings and head, and otherwise 0.8.
    - 0.15 sensitivity: 0.5 unless measured. Then it is higher for a tensor that keeps more of its
      8-bit quality at 4 bits; see `sensitivity_score`.
    - 0.10 smallness: one less its bytes over those of the largest tensor.
    """
    headers = read_headers(model)
    measured = {}
    if measure:
        refuse_quantized(headers, "measure sensitivity")
    with progress_bar(len(headers), "tensor", progress) as bar:
        for name, weight in read_tensors(model) if measure else ():
            if weight.size and weight.dtype in FLOAT_DTYPES.values():
                measured[name] = sensitivity_score(
                    reconstruction_quality(weight, 4), reconstruction_quality(weight, 8)
                )
            bar.update()
        ranking = score_tensors(headers, measured)
        bar.update(len(headers) - bar.n)
    return ranking


def score_tensors(
    headers: list[TensorHeader], sensitivities: Mapping[str, float]
) -> list[TensorImportance]:
    # An encoder and its decoder are separate stacks, each with its own two ends.
    places = {header.name: layer_of(header.name) for header in headers}
    depths = {stack: index + 1 for stack, index in sorted(filter(None, places.values()))}
    largest = max(1, *(header.nbytes for header in headers))

    def score(header: TensorHeader) -> TensorImportance:
        kind, place = kind_of(header.name), places[header.name]
        return TensorImportance(
            tensor=header,
            kind=kind,
            layer=place[1] if place else None,
            type=TYPE_SCORES[kind],
            position=position_score(place[1], depths[place[0]]) if place else 1.0,
            access=1.0 if kind in ("embedding", "head") else 0.8,
            sensitivity=sensitivities.get(header.name, UNMEASURED_SENSITIVITY),
            smallness=1 - header.nbytes / largest,
        )

    return sorted(map(score, headers), key=lambda entry: -entry.score)


def position_score(layer: int, layers: int) -> float:
    """High at both ends of a stack of layers, and lowest at its centre."""
    edge = max(1, min(3, layers // 4))
    distance = min(layer, layers - 1 - layer)
    if distance < edge:
        return 1 - 0.2 * distance / edge
    centre = (layers - 1) // 2
    return 0.5 + 0.1 * (centre - distance) / max(centre - edge, 1)


def sensitivity_score(q25: float, q50: float) -> float:
    """From the reconstruction quality at a quarter and at half of 16 bits."""
    return 2 * min(max(q25 / max(q50, 0.01) - 0.5, 0.0), 0.5)


def reconstruction_quality(weight: mx.array, bits: int) -> float:
    """One less the relative error (Frobenius) of quantising to `bits`, within [0, 1]."""
    values = weight.astype(mx.float32).flatten()
    groups = mx.pad(values, (0, -values.size % GROUP_SIZE), mode="edge").reshape(-1, GROUP_SIZE)
    restored = mx.dequantize(*mx.quantize(groups, GROUP_SIZE, bits), GROUP_SIZE, bits)
    error = _norm(restored - groups)
    if not math.isfinite(error):
        return 0.0
    norm = _norm(groups)
    return max(0.0, 1 - error / norm) if norm else 1.0


def _norm(groups: mx.array) -> float:
    return math.sqrt(float(mx.square(groups).sum(axis=-1).sum()))
