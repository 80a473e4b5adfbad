"""Tools that measure what a faster or smaller setting costs. They need the `models` extra."""

import importlib
from typing import Any

# Loaded on first use: ranking tensors should not wait for the model libraries.
_HOMES = {
    "Decoder": "decoders",
    "EvalInterrupt": "runner",
    "EvalReport": "agreement",
    "PrecisionPlan": "precision",
    "Prompt": "suites",
    "RewardWeights": "reward",
    "TuneInterrupt": "tuning",
    "TuneReport": "tuning",
    "compare_with_uniform": "comparison",
    "evaluate": "runner",
    "evaluate_all": "runner",
    "load_model": "decoders",
    "load_suite": "suites",
    "mlp_predicate": "quantization",
    "parse_size": "sizes",
    "plan_precision": "precision",
    "plot_tuning": "plot",
    "quantized_copy": "decoders",
    "rank_tensors": "importance",
    "token_match": "agreement",
    "tune": "tuning",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
