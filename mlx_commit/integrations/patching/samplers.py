"""Know the settings of a sampler that a host's ``make_sampler`` made, and replace it whole."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cache, partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx

from mlx_commit.integrations.patching import sampling, swaps, trials
from mlx_commit.integrations.patching.fingerprint import fingerprint
from mlx_commit.integrations.patching.hook import Declined, Function, Hook, hosts_versions
from mlx_commit.integrations.patching.host_draw import MOST_TOP_TOKENS, HostSampling

UNKNOWN_SAMPLER = Declined("a sampler of your own, or with a rarer filter")
# What our draw lacks, each with the value that turns it off.
RARER_FILTERS = {
    "min_tokens_to_keep": 1,
    "xtc_probability": 0,
    "top_n_sigma": 0,
    "p_less": False,
    "typical_p": 1,
}
_FUSED = {"temp", "top_p", "min_p", "top_k"}
_ARGUMENTS = {*_FUSED, *RARER_FILTERS, "xtc_threshold", "xtc_special_tokens"}
# The fingerprint of each `make_sampler` whose closures we can read.
_READABLE = {"mlx_lm.sample_utils": "db8e8cc2ca835c7c", "mlx_vlm.sample_utils": "dfa5c04f17ff08c3"}
_FILTERS = {("apply_top_p",), ("apply_min_p",), ("apply_top_k",)}

_settings: WeakKeyDictionary[Function, HostSampling | None] = WeakKeyDictionary()


def settings_of(sampler: object) -> HostSampling | None:
    """None unless our draw does all that the sampler does."""
    if not isinstance(sampler, FunctionType):
        return None
    theirs: Function = sampler
    while theirs in hosts_versions:
        theirs = hosts_versions[theirs]
    if theirs not in _settings:
        _settings[theirs] = _read(theirs)
    return _settings[theirs]


def has_rarer_filter(values: Mapping[str, Any]) -> bool:
    return any(values.get(name, off) != off for name, off in RARER_FILTERS.items())


def checked(temp: Any, top_p: Any = 1.0, min_p: Any = 0.0, top_k: Any = 0) -> HostSampling | None:
    """None for values that the host should judge, or refuse in its own words."""
    if not (sampling.is_temperature(temp) and isinstance(top_k, int) and top_k <= MOST_TOP_TOKENS):
        return None
    if not (isinstance(top_p, float | int) and isinstance(min_p, float | int) and 0 <= min_p <= 1):
        return None
    return HostSampling(temp, top_p if 0 < top_p < 1 else 1.0, min_p, max(top_k, 0))


def _from_arguments(values: Mapping[str, Any]) -> HostSampling | None:
    if not _ARGUMENTS.issuperset(values):
        return None
    if values["temp"] == 0:
        return HostSampling()
    if has_rarer_filter(values):
        return None
    return checked(**{name: values[name] for name in _FUSED.intersection(values)})


def _read(sampler: Function) -> HostSampling | None:
    """A sampler that was made before the patch has its settings only in its closures."""
    # By its code, since someone else's wrapper may have borrowed the function's name.
    code, module = sampler.__code__, sampler.__globals__.get("__name__")
    if module not in _READABLE:
        return None
    if code.co_qualname == "greedy_sampler":
        return HostSampling()
    make = inspect.unwrap(sampler.__globals__["make_sampler"])
    if not (_is_readable(make, module) and code in make.__code__.co_consts):
        return None
    if code.co_names == ("mx", "argmax"):
        return HostSampling()
    values = dict(inspect.getclosurevars(sampler).nonlocals)
    methods = values.pop("sampling_methods", None)
    if methods is None or any(x.__code__.co_names not in _FILTERS for x in methods):
        return None
    for method in methods:
        values |= inspect.getclosurevars(method).nonlocals
    return _from_arguments(values)


@cache
def _is_readable(make: Function, module: str) -> bool:
    try:
        return fingerprint(make) == _READABLE[module]
    except (AttributeError, OSError):  # It has no source.
        return False


def _replace(coldest: float, theirs: Function, arguments: Mapping[str, Any]) -> Function | None:
    if not isinstance(theirs, FunctionType) or theirs.__name__ == "greedy_sampler":
        return None  # That one has a hook of its own.
    request = _from_arguments(arguments)
    if request and 0 < request.temperature < coldest:
        return None
    _settings[theirs] = request
    if request is None:
        return None
    if not request.temperature:
        return sampling.greedy_sampler

    def sample(logprobs: mx.array) -> Any:
        ids = sampling.draw(logprobs, request)
        return NotImplemented if isinstance(ids, Declined) else ids  # Its steps give the reason.

    return sample


def _try(coldest: float, make: Function) -> Iterator[Any]:
    yield make(0.0, top_k=2)(trials.logprobs())
    yield trials.TrialDraws(make(coldest)(trials.repeated(coldest)))
    # In another order, or after the temperature, the filters would keep other tokens.
    for filters in {"top_p": 0.6, "top_k": 4}, {"top_p": 0.9, "min_p": 0.45}, {"top_k": 2}:
        yield trials.TrialDraws(make(3.0, **filters)(trials.repeated()))


def _check_owner(module: str) -> str | None:
    """Someone else's wrapper may pass on other arguments than those that we see."""
    names = getattr(swaps.hosts_own(f"{module}:make_sampler"), "__globals__", {})
    return None if names.get("__name__") == module else "has been replaced by another library"


def hook(host: str, coldest: float) -> Hook:
    """A host may raise a temperature below ``coldest``, so such arguments prove nothing."""
    return Hook(
        f"{host}.sample_utils:make_sampler",
        partial(_replace, coldest),
        partial(_try, coldest),
        check=partial(_check_owner, f"{host}.sample_utils"),
        makes=True,
        optional=True,
        gain="one draw in place of a pass for each filter",
    )
