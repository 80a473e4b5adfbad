"""Read the settings of a sampler that a host's ``make_sampler`` made, and replace it whole."""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx

from mlx_commit.integrations.patching import sampling, trials
from mlx_commit.integrations.patching.hook import Declined, Function, Hook, hosts_versions
from mlx_commit.integrations.patching.host_draw import MOST_TOP_TOKENS, HostSampling

UNKNOWN_SAMPLER = Declined("a sampler of your own, or with a rarer filter")
_MODULES = "mlx_lm.sample_utils", "mlx_vlm.sample_utils"
_GREEDY = "greedy_sampler", "make_sampler.<locals>.<lambda>"
_FILTERS = {("apply_top_p",), ("apply_min_p",), ("apply_top_k",)}

_settings: WeakKeyDictionary[Function, HostSampling | None] = WeakKeyDictionary()


def settings_of(sampler: object) -> HostSampling | None:
    """None unless our draw does all that the sampler does."""
    if not isinstance(sampler, FunctionType):
        return None
    try:
        return _settings[sampler]
    except KeyError:
        found = _settings[sampler] = _read(hosts_versions.get(sampler, sampler))
        return found


def checked(temp: Any, top_p: Any = 1.0, min_p: Any = 0.0, top_k: Any = 0) -> HostSampling | None:
    """None for values that the host should judge, or refuse in its own words."""
    if not (sampling.is_temperature(temp) and isinstance(top_k, int) and top_k <= MOST_TOP_TOKENS):
        return None
    if not (isinstance(top_p, float | int) and isinstance(min_p, float | int) and 0 <= min_p <= 1):
        return None
    return HostSampling(temp, top_p if 0 < top_p < 1 else 1.0, min_p, max(top_k, 0))


def _read(sampler: Function) -> HostSampling | None:
    # By its code, since someone else's wrapper may have borrowed the function's name.
    name = sampler.__code__.co_qualname
    if sampler.__globals__.get("__name__") not in _MODULES:
        return None
    if name in _GREEDY:
        return HostSampling()
    if name != "make_sampler.<locals>.sampler":
        return None
    values = dict(inspect.getclosurevars(sampler).nonlocals)
    for method in values.pop("sampling_methods"):
        if method.__code__.co_names not in _FILTERS:
            return None
        values |= inspect.getclosurevars(method).nonlocals
    return checked(**values) if values.pop("min_tokens_to_keep", 1) == 1 else None


def _replace(theirs: Function) -> Function | None:
    request = settings_of(theirs)
    if request is None or theirs.__name__ == "greedy_sampler":  # That has a hook of its own.
        return None
    if not request.temperature:
        return sampling.greedy_sampler

    def sample(logprobs: mx.array) -> Any:
        ids = sampling.draw(logprobs, request)
        return NotImplemented if isinstance(ids, Declined) else ids  # Its steps give the reason.

    return sample


def _try(make: Function) -> Iterator[trials.TrialDraws]:
    """In another order, or after the temperature, the filters would keep other tokens."""
    for filters in {"top_p": 0.6, "top_k": 4}, {"top_p": 0.9, "min_p": 0.45}, {"top_k": 2}:
        yield trials.TrialDraws(make(3.0, **filters)(trials.repeated()))


def hook(host: str, digest: str) -> Hook:
    path = f"{host}.sample_utils:make_sampler"
    return Hook(path, _replace, _try, {path: digest}, makes=True, optional=True)
