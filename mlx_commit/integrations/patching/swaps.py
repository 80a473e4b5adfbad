"""Put hooks into the loaded hosts, and take them out again."""

import pkgutil
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from mlx_commit.integrations.patching import payoff
from mlx_commit.integrations.patching.hook import Declined, Function, Hook, is_served


class Counts(NamedTuple):
    served: Counter[str]  # by function
    declined: Counter[str]  # by reason
    drafted: Counter[str]


class _Swap:
    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self.counts: list[Counts] = []  # Of every patch that covers it.
        self.original: Function = pkgutil.resolve_name(hook.path)
        self.hooked = hook.around(self.original, self._gate)

    def _gate(self, call: Callable[[], Any]) -> Any:
        # A reference that someone took meanwhile goes back to the host's code with the rest.
        if self.hook.path not in _swaps or payoff.on_trial.get() is not None:
            return NotImplemented
        result = call() if not self.hook.needs_kernels or payoff.is_fused() else payoff.NO_BACKEND
        if self.hook.counted and result is not NotImplemented:
            count(self.hook.path, result if isinstance(result, Declined) else None)
        return result

    def rebind(self, old: Function, new: Function) -> None:
        """In its owner, and in every module of the host that has imported it by name."""
        module_name, _, qualified_name = self.hook.path.partition(":")
        class_name, _, attribute = qualified_name.rpartition(".")
        if class_name:
            owners = [pkgutil.resolve_name(f"{module_name}:{class_name}")]
        else:
            host = module_name.partition(".")[0]
            loaded = (x for name, x in sys.modules.copy().items() if name.partition(".")[0] == host)
            owners = [x for x in loaded if attribute in getattr(x, "__dict__", ())]
        for owner in owners:
            if getattr(owner, attribute, None) is old:
                setattr(owner, attribute, new)


class _TrialSwap(_Swap):
    """Other threads, which may be generating, pass through it."""

    has_served = False

    def _gate(self, call: Callable[[], Any]) -> Any:
        if self.hook not in (payoff.on_trial.get() or ()):
            return NotImplemented
        result = call()
        self.has_served |= is_served(result)
        return result


_swaps: dict[str, _Swap] = {}


@contextmanager
def trying(*hooks: Hook) -> Iterator[list[_TrialSwap]]:
    """On this thread, the hosts run these hooks and no others."""
    tried = [_TrialSwap(hook) for hook in hooks]
    with ExitStack() as stack:
        stack.callback(payoff.on_trial.reset, payoff.on_trial.set(hooks))
        for swap in tried:
            stack.callback(swap.rebind, swap.hooked, swap.original)
            swap.rebind(swap.original, swap.hooked)
        yield tried


def hosts_own(path: str) -> Function:
    """The function at this path, as it is without our hook."""
    found: Function = pkgutil.resolve_name(path)
    swap = _swaps.get(path)
    return swap.original if swap and found is swap.hooked else found


def installed() -> Collection[str]:
    """The paths of the hooks in place."""
    tried = payoff.on_trial.get()
    return _swaps.keys() if tried is None else [hook.path for hook in tried]


def count(path: str, declined: Declined | None = None) -> None:
    """Note a call that the hook at this path has served or declined."""
    if (swap := _swaps.get(path)) and payoff.on_trial.get() is None:
        for counts in swap.counts:
            if declined:
                counts.declined[declined.reason] += 1
            else:
                counts.served[swap.hook.name] += 1


def tally(path: str, drafted: Mapping[str, int]) -> None:
    """Note the tokens, passes and guesses of the loop at this path."""
    if (swap := _swaps.get(path)) and payoff.on_trial.get() is None:
        for counts in swap.counts:
            counts.drafted.update(drafted)


def install_only(hooks: Collection[tuple[Hook, Counts]]) -> None:
    """Make these the hooks in place. Of two with one path, the later serves."""
    wanted = {hook.path: hook for hook, _ in hooks}
    for path, swap in list(_swaps.items()):
        if wanted.get(path) is not swap.hook:
            swap.rebind(swap.hooked, swap.original)
            del _swaps[path]
    for path, hook in wanted.items():
        if path not in _swaps:
            swap = _swaps[path] = _Swap(hook)
            swap.rebind(swap.original, swap.hooked)
        _swaps[path].counts = [counts for other, counts in hooks if other.path == path]
