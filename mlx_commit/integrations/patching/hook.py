"""One function of a host, what replaces it, and how to tell that the two agree."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

Function: TypeAlias = Callable[..., Any]
# Yields arrays, plain values or `TrialDraws`, from the function that it is given or from a loop.
Trial: TypeAlias = Callable[[Function], Iterable[Any]]
# Decides whether a call goes to our function, and returns its result or NotImplemented.
Gate: TypeAlias = Callable[[Callable[[], Any]], Any]

# The host's function behind each one that stands in for it.
hosts_versions: WeakKeyDictionary[Function, Function] = WeakKeyDictionary()


class Declined(NamedTuple):
    """What a replacement returns to leave a call to the host, with the reason that users see."""

    reason: str


@dataclass(frozen=True, eq=False)
class Hook:
    """A replacement takes the host's arguments, and returns its result or :class:`Declined`.

    It returns NotImplemented for a call that has nothing to fuse, or that another hook will see.

    Attributes:
        path: The host's function, as ``pkgutil.resolve_name`` reads it.
        trial: Both versions must give it the same results, and ours must serve it at least once.
            Ours then stands in the host's place too, with the hooks that it needs. So a trial may
            call the function itself, or run a toy model through a loop that calls it.
        fingerprints: For code that no trial can run: the digest of each function, by path, whose
            inner workings the replacement relies on.
        check: Says what is wrong with the host, if anything, where neither of those will do.
        needs: Earlier hooks of the same part, whose checks must pass too.
        wraps: The replacement gets the host's function as its first argument.
        makes: The host's function returns a function. The replacement gets that one and the
            arguments by name, and returns its replacement, or None.
        optional: A host that fails this hook's checks is patched without it.
        gain: What the user then loses, in the words of the warning.
        counted: False if the replacement only prepares for other hooks.
        needs_kernels: False if it is worth having under pure MLX too.
    """

    path: str
    replacement: Function
    trial: Trial | None = None
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    check: Callable[[], str | None] | None = None
    needs: "Hook | tuple[Hook, ...]" = ()
    wraps: bool = False
    makes: bool = False
    optional: bool = False
    gain: str = "some speed"
    counted: bool = True
    needs_kernels: bool = True

    @property
    def name(self) -> str:
        return self.path.replace(":", ".")

    @property
    def needed(self) -> tuple["Hook", ...]:
        """The hooks that it needs, each after those that it needs in turn."""
        direct = (self.needs,) if isinstance(self.needs, Hook) else self.needs
        return tuple(dict.fromkeys(x for hook in direct for x in (*hook.needed, hook)))

    def around(self, original: Function, gate: Gate) -> Function:
        """The function that takes the place of ``original``."""
        if not self.makes:
            ours = functools.partial(self.replacement, original) if self.wraps else self.replacement
            return _either(ours, original, gate)

        signature = inspect.signature(original)

        @functools.wraps(original)
        def make(*args: Any, **kwargs: Any) -> Any:
            theirs = original(*args, **kwargs)
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            ours = self.replacement(theirs, call.arguments)
            return theirs if ours is None else _either(ours, theirs, gate)

        return make


def is_served(result: object) -> bool:
    return not (result is NotImplemented or isinstance(result, Declined))


def _either(ours: Function, theirs: Function, gate: Gate) -> Function:
    @functools.wraps(theirs)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        result = gate(functools.partial(ours, *args, **kwargs))
        return result if is_served(result) else theirs(*args, **kwargs)

    hosts_versions[hooked] = theirs
    return hooked
