"""The checks of the kernels that give log-probabilities, and of their backward pass."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..contract.logits import EVERY_OPTION, Scaling
from ..contract.logprobs import (
    LEADERS_AND_CUTOFF,
    LOGPROBS_GRADIENT,
    TOKEN_LOGPROBS,
    TOP_TOKENS,
    FilteredLeaders,
    Leaders,
)
from ..contract.sampling import SAMPLE_TOKENS, Reporting
from ..contract.schema import Mismatch, Operands, Results, fields_of
from .logits import CUTOFF_CHECK, LOGIT_SAMPLES, TWO_KEYS, long_probe, odd_probes
from .samples import (
    CROWDED_ROWS,
    EARLY_TOKENS,
    LATE_TOKENS,
    LIKELY,
    LONG_ROWS,
    LONG_VOCAB,
    LONGEST_ROW,
    LONGEST_VOCAB,
    ODD_ROWS,
    VOCAB,
    in_pairs,
)
from .schema import KernelCheck, Probe, Simd

# Likely, barred and repeated tokens, and some outside the vocabulary.
_ASKED_IDS = in_pairs([[*tokens, -1, VOCAB, *range(20), 0] for tokens in LIKELY])
_LONG_IDS = [[[[*EARLY_TOKENS, *LATE_TOKENS]], [[*LATE_TOKENS[::-1], *EARLY_TOKENS]]]]
_SAMPLES = LOGIT_SAMPLES | {"token_ids": _ASKED_IDS, "ignore_index": [3]}
_TIED_VOCAB = 3 * VOCAB  # more tiles than a threadgroup has simdgroups


def _few_values(vocab: int) -> list[Any]:
    """Ties in every tile."""
    return [[float(token % period == 0) for token in range(vocab)] for period in (97, 89)]


def _usable_logits(_: Operands, found: Results) -> Results:
    return found._replace(
        leading_logits=mx.where(mx.isnan(found.logprobs), 0, found.leading_logits)
    )


def _with_leaders(probe: Probe) -> Probe:
    """A probe of `find_cutoff`, which lists some tokens too."""
    filters = {name: getattr(probe.settings, name) for name in fields_of(type(probe.settings))}
    return replace(probe, settings=FilteredLeaders(**filters, count=max(filters["top_k"], 3)))


def _usable_masses(_: Operands, found: Results) -> Results:
    peak = mx.where(mx.isnan(found.rivals, stream=mx.cpu), 0, found.peak, stream=mx.cpu)
    return found._replace(peak=peak, rivals=mx.log1p(found.rivals, stream=mx.cpu))


def _explores(given: Operands, found: Results) -> Results:
    drawn, greedy = found.sampled_ids, found.ids[..., 0]
    if given.keys is not None and mx.all((drawn < 0) | mx.equal(drawn, greedy)):
        raise Mismatch("every draw is the greedy token.")
    return found._replace(leading_logits=mx.where(found.ids < 0, 0, found.leading_logits))


def _logprobs_of(simd: Simd, given: Operands, settings: Scaling, ids: mx.array) -> mx.array:
    options = {name: getattr(given, name) for name in EVERY_OPTION}
    operands = TOKEN_LOGPROBS.Operands(
        given.logits, token_ids=mx.expand_dims(ids, -1, stream=mx.cpu), **options
    )
    logprobs = simd(TOKEN_LOGPROBS, operands, Scaling.from_buffer_copy(settings)).logprobs
    return mx.squeeze(logprobs, -1, stream=mx.cpu)


def possible_draws(
    simd: Simd, given: Operands, settings: Scaling, drawn: mx.array, greedy: mx.array, floor: float
) -> mx.array:
    """`drawn` where a position draws and its log-probability is above `floor`, or else `greedy`."""
    if given.keys is None:
        return greedy
    logprobs: Any = mx.flatten(_logprobs_of(simd, given, settings, drawn), stream=mx.cpu).tolist()
    temperatures = (
        [settings.temperature] if given.temperature is None else given.temperature.tolist()
    )
    run = len(logprobs) // len(temperatures)
    possible = [x > floor and temperatures[i // run] > 0 for i, x in enumerate(logprobs)]
    return mx.where(
        mx.array(possible).reshape(drawn.shape, stream=mx.cpu), drawn, greedy, stream=mx.cpu
    )


def _reported(simd: Simd, given: Operands, settings: Reporting, found: Results) -> Results:
    greedy = simd(SAMPLE_TOKENS, given._replace(keys=None), settings)
    ids = possible_draws(simd, given, settings, found.sampled_ids, greedy.sampled_ids, -math.inf)
    if settings.processed:
        logprobs = _logprobs_of(simd, given, settings, ids)
    else:
        own = Scaling(settings.vocab, 1, settings.softcap)
        logprobs = _logprobs_of(simd, SAMPLE_TOKENS.Operands(given.logits), own, ids)
    logprobs = mx.where(mx.less(ids, 0, stream=mx.cpu), math.nan, logprobs, stream=mx.cpu)
    return greedy._replace(sampled_ids=ids, sampled_logprobs=logprobs)


def _by_position(function: Callable[..., Any], *nested: list[Any]) -> Any:
    if isinstance(nested[0][0], list):
        return [_by_position(function, *parts) for parts in zip(*nested, strict=True)]
    return function(*nested)


def _gradient_probe(
    settings: Scaling, logits: list[Any], ids: list[Any], **samples: list[Any]
) -> Probe:
    """With what the forward pass would find, so of logits that every float type holds exactly."""
    cap: float = settings.softcap
    temperature: float = samples.get("temperature", [settings.temperature])[0]

    def score(x: float) -> float:
        return (cap * math.tanh(x / cap) if cap and x != -math.inf else x) / temperature

    def rivals(row: list[float]) -> float:
        best = score(max(row))
        return sum(count * math.exp(score(x) - best) for x, count in Counter(row).items()) - 1

    def quarters(row: list[float]) -> list[float]:
        rounded = {x: round(4 * x) / 4 if math.isfinite(x) else x for x in set(row)}
        return [rounded[x] for x in row]

    def cotangents(tokens: list[int]) -> list[float]:
        # A position whose first two tokens are odd has none.
        return [(i % 5 - 1) / 32 * (1 - tokens[0] * tokens[1] % 2) for i in range(len(tokens))]

    rows = _by_position(quarters, logits)
    samples |= {
        "logits": rows,
        "token_ids": ids,
        "peak": _by_position(max, rows),
        "rivals": _by_position(rivals, rows),
        "cotangents": _by_position(cotangents, ids),
    }
    return Probe(settings, samples=samples)


def _usable_gradient(given: Operands, found: Results) -> Results:
    unusable = mx.expand_dims(mx.isnan(given.rivals, stream=mx.cpu), -1, stream=mx.cpu)
    return found._replace(gradient=mx.where(unusable, 0, found.gradient, stream=mx.cpu))


CHECKS = [
    KernelCheck(
        TOP_TOKENS,
        _SAMPLES,
        [
            Probe(Leaders(VOCAB, 1, 0, count=3)),
            Probe(Leaders(VOCAB, 1, 30, count=9), EVERY_OPTION),
            Probe(Leaders(VOCAB, 0.5, 0, count=256), samples={"logits": _few_values(VOCAB)}),
            Probe(
                Leaders(_TIED_VOCAB, 1, 0, count=3), samples={"logits": _few_values(_TIED_VOCAB)}
            ),
            *odd_probes(Leaders(VOCAB, 1, 0, count=5)),
            long_probe(Leaders(LONG_VOCAB, 1, 0, count=7)),
            Probe(Leaders(LONG_VOCAB, 1, 0, count=256), samples={"logits": CROWDED_ROWS}),
            Probe(Leaders(LONGEST_VOCAB, 1, 0, count=4), samples={"logits": LONGEST_ROW}),
        ],
        observe=_usable_logits,
    ),
    KernelCheck(
        LEADERS_AND_CUTOFF,
        CUTOFF_CHECK.samples,
        [*map(_with_leaders, CUTOFF_CHECK.probes)],
        observe=lambda given, found: _usable_logits(given, CUTOFF_CHECK.observe(given, found)),
    ),
    KernelCheck(
        SAMPLE_TOKENS,
        _SAMPLES,
        [
            Probe(Reporting(VOCAB, 1, 0, count=3), ["keys"]),
            Probe(Reporting(VOCAB, 1, 0, count=0)),
            Probe(Reporting(VOCAB, 0.7, 0, count=256), ["keys"]),
            Probe(Reporting(VOCAB, 1, 30, count=9), [*EVERY_OPTION, "keys"]),
            Probe(Reporting(VOCAB, 1, 30, count=9, processed=True), EVERY_OPTION),
            *odd_probes(Reporting(VOCAB, 1, 0, count=5), keys=TWO_KEYS),
            long_probe(Reporting(LONG_VOCAB, 1, 0, count=7), keys=TWO_KEYS),
            odd_probes(Reporting(VOCAB, 1, 0, count=2, processed=True))[0],
            Probe(Reporting(LONG_VOCAB, 1, 0, count=256), samples={"logits": CROWDED_ROWS}),
            Probe(Reporting(LONGEST_VOCAB, 1, 0, count=4), samples={"logits": LONGEST_ROW}),
        ],
        observe=_explores,
        describe=_reported,
    ),
    KernelCheck(
        TOKEN_LOGPROBS,
        _SAMPLES,
        [
            Probe(Scaling(VOCAB, 0.1, 0), ["ignore_index"]),
            Probe(Scaling(VOCAB, 1, 30), EVERY_OPTION),
            *odd_probes(Scaling(VOCAB, 1, 0), token_ids=in_pairs(_ASKED_IDS)),
            long_probe(
                Scaling(LONG_VOCAB, 1, 0), token_ids=[[[[*EARLY_TOKENS, *LATE_TOKENS]]] * 2]
            ),
        ],
        observe=_usable_masses,
    ),
    KernelCheck(
        LOGPROBS_GRADIENT,
        _SAMPLES,
        [
            _gradient_probe(
                Scaling(VOCAB, 0.5, 0), _SAMPLES["logits"], _ASKED_IDS, ignore_index=[3]
            ),
            replace(
                _gradient_probe(
                    Scaling(VOCAB, 1, 30), ODD_ROWS, in_pairs(_ASKED_IDS), temperature=[1.5]
                ),
                strided=True,
            ),
            _gradient_probe(Scaling(LONG_VOCAB, 1, 0), LONG_ROWS, _LONG_IDS),
        ],
        observe=_usable_gradient,
    ),
]
