"""Whether a hook fits the host that is installed."""

import inspect
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from mlx_commit import token_stats
from mlx_commit.backends.choice import FALLBACK, active_backend, use_backend
from mlx_commit.integrations.patching.fingerprint import fingerprint
from mlx_commit.integrations.patching.hook import Function, Hook, Trial
from mlx_commit.integrations.patching.swaps import hosts_own, trying
from mlx_commit.integrations.patching.trials import agree, logprobs


def find_faults(hooks: Iterable[Hook]) -> dict[Hook, str]:
    """Why each hook that does not fit does not, in words that follow its name."""
    # A GPU would compile kernels that only the trials use. Pure MLX is their definition.
    backend = "cpu" if active_backend() == "cpu" else FALLBACK
    with use_backend(backend):
        # In a trial, an error of ours would look like a change in the host.
        with trying():
            mx.eval(token_stats(logprobs(), temperature=0))
        return _faults(hooks)


def _faults(hooks: Iterable[Hook]) -> dict[Hook, str]:
    faults: dict[Hook, str] = {}
    for hook in hooks:
        if lacking := next((x for x in hook.needed if x in faults), None):
            faults[hook] = f"relies on {lacking.name}, which {faults[lacking]}"
        elif why := _fault(hook):
            faults[hook] = why
    return faults


def _fault(hook: Hook) -> str | None:
    try:
        original = hosts_own(hook.path)
    except (ImportError, AttributeError) as error:
        return f"is missing ({error})"
    try:
        if not (hook.makes or _takes_arguments_of(original, hook)):
            return "has changed its arguments"
        for path, digest in hook.fingerprints.items():
            if fingerprint(hosts_own(path)) != digest:
                return (
                    "has changed" if path == hook.path else f"relies on {path}, which has changed"
                )
        if hook.check and (why := hook.check()):
            return why
        return _fault_in_trial(hook, hook.trial, original) if hook.trial else None
    except Exception as error:  # Code that we have never seen can raise anything.
        return f"has changed, and could not be checked ({type(error).__name__}: {error})"


def _takes_arguments_of(original: Function, hook: Hook) -> bool:
    """An older release may lack the last of our arguments."""
    ours = list(inspect.signature(hook.replacement).parameters.values())[hook.wraps :]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in ours):
        return True
    theirs = [(x.name, x.default) for x in inspect.signature(original).parameters.values()]
    return theirs == [(x.name, x.default) for x in ours[: len(theirs)]]


def _fault_in_trial(hook: Hook, trial: Trial, original: Function) -> str | None:
    with trying(), _own_random_state():
        expected = list(trial(original))
    with trying(*hook.needed, hook) as (*_, swap), _own_random_state():
        if not agree(expected, list(trial(swap.hooked))):
            return "has changed its results"
    return None if swap.has_served else "has arguments, fields or callers that we do not know"


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Make a verdict repeatable, and leave the user's seeded draws as they would have been."""
    state: Any = mx.random.state
    try:
        high, low = state[0].tolist()
    except RuntimeError:  # A compiled sampler that raises leaves its placeholder as the state.
        high, low = 0, secrets.randbits(32)
    mx.random.seed(0)
    try:
        yield
    finally:
        mx.random.seed(high << 32 | low)  # A key is the two halves of its seed.
