"""Whether a hook fits the host that is installed."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from mlx_commit.integrations.patching.fingerprint import fingerprint
from mlx_commit.integrations.patching.hook import Function, Hook, Probe
from mlx_commit.integrations.patching.probes import agree
from mlx_commit.integrations.patching.swaps import hosts_own


def fault(hook: Hook) -> str | None:
    """Why the hook does not fit, in words that follow its name."""
    try:
        original = hosts_own(hook.path)
    except (ImportError, AttributeError) as error:
        return f"is missing ({error})"
    try:
        if not _takes_arguments_of(original, hook):
            return "has changed its arguments"
        for path, digest in hook.fingerprints.items():
            if fingerprint(hosts_own(path)) != digest:
                return (
                    "has changed" if path == hook.path else f"relies on {path}, which has changed"
                )
        if hook.probe and not _behave_alike(hook.probe, original, hook.around(original)):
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


def _behave_alike(probe: Probe, theirs: Function, ours: Function) -> bool:
    with _own_random_state():
        expected = list(probe(theirs))
    with _own_random_state():
        return agree(expected, list(probe(ours)))


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Make a verdict repeatable, and leave the user's seeded draws as they would have been."""
    state: Any = mx.random.state
    high, low = state[0].tolist()
    mx.random.seed(0)
    try:
        yield
    finally:
        mx.random.seed(high << 32 | low)  # A key is the two halves of its seed.
