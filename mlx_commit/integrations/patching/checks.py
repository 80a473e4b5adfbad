"""Whether a hook fits the host that is installed."""

import inspect
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from mlx_commit import token_stats
from mlx_commit.integrations.patching.fingerprint import fingerprint
from mlx_commit.integrations.patching.hook import Function, Hook, Trial
from mlx_commit.integrations.patching.swaps import hosts_own, suspended
from mlx_commit.integrations.patching.trials import agree, logprobs


def find_faults(hooks: Iterable[Hook]) -> dict[Hook, str]:
    """Why each hook that does not fit does not, in words that follow its name."""
    # In a trial, an error of ours would look like a change in the host.
    mx.eval(token_stats(logprobs(), temperature=0))
    faults: dict[Hook, str] = {}
    for hook in hooks:
        if hook.needs and hook.needs in faults:
            faults[hook] = f"relies on {hook.needs.name}, which {faults[hook.needs]}"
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
        if hook.trial and not _behave_alike(hook.trial, original, hook.around(original)):
            return "has changed its results"
    except Exception as error:  # Code that we have never seen can raise anything.
        return f"has changed, and could not be checked ({type(error).__name__}: {error})"
    return None


def _takes_arguments_of(original: Function, hook: Hook) -> bool:
    """An older release may lack the last of our arguments."""
    ours = list(inspect.signature(hook.replacement).parameters.values())[hook.wraps :]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in ours):
        return True
    theirs = [(x.name, x.default) for x in inspect.signature(original).parameters.values()]
    return theirs == [(x.name, x.default) for x in ours[: len(theirs)]]


def _behave_alike(trial: Trial, theirs: Function, ours: Function) -> bool:
    token = suspended.set(True)
    try:
        with _own_random_state():
            expected = list(trial(theirs))
        with _own_random_state():
            return agree(expected, list(trial(ours)))
    finally:
        suspended.reset(token)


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
