"""Which logits processors are mlx-lm's own."""

import inspect
from functools import lru_cache
from types import CodeType, FunctionType

from mlx_commit.integrations.patching.hook import Function

_PENALTIES = "repetition", "presence", "frequency"
_SETTINGS = "penalty", "context_size"
# The arguments that we know of each maker. An older release lacks some.
_MAKERS = {
    "make_logits_processors": {"logit_bias", *(f"{x}_{y}" for x in _PENALTIES for y in _SETTINGS)},
    **{f"make_{x}_penalty": set(_SETTINGS) for x in _PENALTIES},
}
# Anything else that a processor held could be a memory of earlier calls.
_CONSTANTS = {"indices", "values", *_SETTINGS}


def is_known(processor: object) -> bool:
    """Whether it is mlx-lm's bias or one of its penalties, which remember nothing between calls.

    They may overwrite the logits that they are given.
    """
    from mlx_lm import sample_utils

    names = vars(sample_utils)
    if not (isinstance(processor, FunctionType) and processor.__globals__ is names):
        return False
    return processor.__code__ in _code_made_by(*map(names.get, _MAKERS))


@lru_cache(maxsize=1)
def _code_made_by(*makers: Function | None) -> frozenset[CodeType]:
    found: list[CodeType] = []
    for maker, arguments in zip(makers, _MAKERS.values(), strict=True):
        if maker is None:
            continue
        maker = inspect.unwrap(maker)
        if not (inspect.isfunction(maker) and arguments >= {*inspect.signature(maker).parameters}):
            return frozenset()
        found += [x for x in maker.__code__.co_consts if isinstance(x, CodeType)]
    return frozenset(x for x in found if _CONSTANTS.issuperset(x.co_freevars))
