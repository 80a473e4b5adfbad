"""The main ops as workloads: their inputs, our calls, and the baseline's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

import mlx_commit as mc
from mlx_commit.benchmark import baseline, inputs
from mlx_commit.benchmark.inputs import POLICY, StepInputs
from mlx_commit.benchmark.timing import Call

_STOPS = POLICY.stop_token_ids
_BUDGET = POLICY.failure_budget
_BOUND = 0.1
_RULE = mc.EntropyBound(_BOUND)

_EDITS = {"suppress_ids": (0, 2, 3), "repetition_penalty": 1.3, "recent_ids": [*range(9, 999, 50)]}
_TRUNCATION = {"top_k": 50, "top_p": 0.95, "min_p": 0.05}
FILTERS: dict[str, dict[str, Any]] = {
    **{name: {name: value} for name, value in _TRUNCATION.items()},
    "edits": _EDITS,
    "all filters": _EDITS | _TRUNCATION,
}
_OPTIONS = {"": {}, "softcap": {"softcap": 30.0, "temperature": 0.8}, **FILTERS}
_REQUEST = {
    "logit_bias": {token: token % 7 - 3.0 for token in range(3, 30000, 1000)},
    "recent_ids": [token**2 % 9973 for token in range(64)] * 2,
    "repetition_penalty": 1.3,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
}
# The share of the vocabulary that a grammar allows: inside a string, and at a key or a number.
GRAMMARS = {"request": 0.97, "request, half allowed": 0.5, "request, few allowed": 0.002}


@dataclass(frozen=True)
class Workload:
    """`ours` and `plain` take what `make_input` returns. Their outputs begin alike."""

    name: str
    shape: tuple[int, int]
    make_input: Callable[[], Any]
    ours: Callable[[Any], Any]
    plain: Callable[[Any], Any]
    tolerance: float = 1e-5
    sampling_error: float = 0  # a further, absolute tolerance
    random_outputs: int = 0  # this many leading outputs are draws, and cannot be compared
    reads_logits: bool = False

    @property
    def size(self) -> str:
        return " x ".join(map(str, self.shape))

    def __str__(self) -> str:
        return f"{self.name}, {self.size}"

    def calls(self, data: Any) -> dict[str, Call]:
        """Ours, and the baseline eager and compiled."""
        functions = {"ours": self.ours, "eager": self.plain, "compiled": mx.compile(self.plain)}
        return {name: partial(function, data) for name, function in functions.items()}

    def agree(self, ours: Any, plain: Any) -> bool:
        """Integers must be equal, and floats close."""
        pairs = list(zip(arrays_in(ours), arrays_in(plain), strict=False))[self.random_outputs :]
        return bool(pairs) and all(self._close(*pair) for pair in pairs)

    def _close(self, a: mx.array, b: mx.array) -> bool:
        if a.shape == b.shape and mx.issubdtype(a.dtype, mx.floating):
            atol = min(self.tolerance, 2e-3) + self.sampling_error
            return bool(mx.allclose(a, b, rtol=self.tolerance, atol=atol))
        return bool(mx.array_equal(a, b))


def arrays_in(tree: Any) -> list[mx.array]:
    if isinstance(tree, mx.array):
        return [tree]
    return [array for branch in tree for array in arrays_in(branch)]


def select(c: StepInputs, sampled_risk: mx.array, greedy_risk: mx.array) -> list[mx.array]:
    decision = mc.select_commit_lengths(
        c.stats.sampled_ids,
        sampled_risk,
        c.state.failure_rate,
        c.stats.greedy_ids,
        greedy_risk,
        ponder_steps=c.state.ponder_steps,
        stagnation_steps=c.state.stagnation_steps,
        active_rows=c.active,
        remaining_lengths=c.remaining,
        failure_budget=_BUDGET,
        stop_token_id=_STOPS,
        stagnation_threshold=POLICY.stagnation_threshold,
        min_progress=POLICY.min_progress,
        max_ponder_steps=POLICY.max_ponder_steps,
        valid_mask=c.valid,
    )
    return list(vars(decision).values())


def reasons(lengths: mx.array, jumps: mx.array, ids: mx.array) -> mx.array:
    return mc.infer_commit_reason(
        lengths, jump_rows=jumps, commit_token_ids=ids, terminal_token_ids=_STOPS
    )


def _chain(c: StepInputs) -> list[mx.array]:
    sampled_risk = mc.fused_commit_failure_rate(c.stats.sampled_confidence, c.stats.entropy)
    greedy_risk = mc.fused_commit_failure_rate(c.stats.greedy_confidence, c.stats.entropy)
    decision = select(c, sampled_risk, greedy_risk)
    return [*decision, reasons(decision[1], decision[3], decision[2])]


def _plain_step(c: StepInputs) -> mc.CommitDecision:
    return baseline.step(c.stats, c.state, c.limits, POLICY)


_CanvasOp = Callable[[StepInputs], Any]


# Ours, then the baseline's.
CANVAS_OPS: dict[str, tuple[_CanvasOp, _CanvasOp]] = {
    "commit_step": (
        lambda c: mc.commit_step(
            c.stats,
            c.state,
            POLICY,
            remaining_lengths=c.remaining,
            active_rows=c.active,
            valid_mask=c.valid,
        ),
        _plain_step,
    ),
    "drop-in ops chained": (_chain, _plain_step),
    "EntropyBound": (
        lambda c: _RULE(c.proposal, c.valid),
        lambda c: baseline.entropy_bound(c.stats.entropy, c.valid, _BOUND),
    ),
}


def _ids(logits: mx.array) -> mx.array:
    return mx.full(logits.shape[:-1], 7)


# Ours, of logits and a key, then the baseline's, of scores and a key.
LOGIT_OPS: dict[str, tuple[Callable[..., Any], Callable[[mx.array, mx.array], Any]]] = {
    "token_stats": (mc.token_stats, baseline.token_stats),
    "token_probabilities": (
        lambda logits, key, **options: mc.token_probabilities(
            logits, dtype=logits.dtype, **options
        ),
        lambda scores, key: mx.softmax(scores, axis=-1).astype(mx.bfloat16),
    ),
    "top_two_margin": (
        lambda logits, key, **options: mc.top_two_margin(logits, **options),
        lambda scores, key: baseline.top_two_margin(scores),
    ),
    # Only the log-probabilities are compared, since the baseline breaks ties in any way.
    "top_tokens": (
        lambda logits, key, **options: mc.top_tokens(logits, 20, **options).logprobs,
        lambda scores, key: baseline.top_tokens(scores, 20),
    ),
    "token_logprobs": (
        lambda logits, key, **options: mc.token_logprobs(logits, _ids(logits), **options),
        lambda scores, key: baseline.token_logprobs(scores, _ids(scores)),
    ),
}


def on_canvas(op: str, batch: int, width: int) -> Workload:
    """One of `CANVAS_OPS`."""
    return Workload(op, (batch, width), partial(inputs.canvas, batch, width), *CANVAS_OPS[op])


def on_logits(
    op: str,
    rows: int,
    vocab: int,
    variant: str = "",
    *,
    dtype: mx.Dtype = mx.bfloat16,
    flat: bool = False,
) -> Workload:
    """One of `LOGIT_OPS`. A `variant` is "softcap", or one of `FILTERS` or of `GRAMMARS`."""
    ours, plain = LOGIT_OPS[op]
    options = _OPTIONS.get(variant, _REQUEST)
    if variant in GRAMMARS:
        options = options | {"allowed": inputs.bitmask(vocab, GRAMMARS[variant])}
    precision = "" if dtype == mx.bfloat16 else str(dtype).removeprefix("mlx.core.")
    return Workload(
        ", ".join(filter(None, [op, variant, precision, "flat" if flat else ""])),
        (rows, vocab),
        lambda: (inputs.logits(rows, vocab, dtype, flat), mx.random.key(0)),
        lambda data: ours(data[0], key=data[1], **options),
        lambda data: plain(baseline.scores(data[0], **options), data[1]),
        tolerance=1e-2,  # the baseline's: it adds a whole vocabulary in one float32 sum
        random_outputs=2 if op == "token_stats" else 0,
        reads_logits=True,
    )
