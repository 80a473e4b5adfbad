"""Put hooks into the loaded hosts, and take them out again."""

import pkgutil
import sys
from collections.abc import Iterable

from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.payoff import is_fused


class _Swap:
    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self.original: Function = pkgutil.resolve_name(hook.path)
        # A reference that someone took meanwhile goes back to the host's code with the rest.
        self.hooked = hook.around(self.original, lambda: hook.path in _swaps and is_fused())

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


_swaps: dict[str, _Swap] = {}


def hosts_own(path: str) -> Function:
    """The function at this path, as it is without our hook."""
    found: Function = pkgutil.resolve_name(path)
    swap = _swaps.get(path)
    return swap.original if swap and found is swap.hooked else found


def install_only(hooks: Iterable[Hook]) -> None:
    """Make these the hooks in place. Of two with one path, the later counts."""
    wanted = {hook.path: hook for hook in hooks}
    for path, swap in list(_swaps.items()):
        if wanted.get(path) is not swap.hook:
            swap.rebind(swap.hooked, swap.original)
            del _swaps[path]
    for path, hook in wanted.items():
        if path not in _swaps:
            swap = _swaps[path] = _Swap(hook)
            swap.rebind(swap.original, swap.hooked)
