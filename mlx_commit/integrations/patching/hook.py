"""One function of a host, what replaces it, and how to tell that the two agree."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

Function: TypeAlias = Callable[..., Any]
# Calls the function that it is given on small inputs, and yields arrays or `TrialDraws`.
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
        trial: For a small, pure function. Both versions must give it the same results.
        fingerprints: For code that no trial can run: the digest of each function, by path, whose
            inner workings the replacement relies on.
        needs: An earlier hook of the same part, whose checks must pass too.
        wraps: The replacement gets the host's function as its first argument.
        makes: The host's function returns a function. The replacement gets that one, and returns
            its replacement, or None.
        optional: A host that fails this hook's checks is patched without it.
        counted: False if the replacement only prepares for other hooks.
    """

    path: str
    replacement: Function
    trial: Trial | None = None
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    needs: "Hook | None" = None
    wraps: bool = False
    makes: bool = False
    optional: bool = False
    counted: bool = True

    @property
    def name(self) -> str:
        return self.path.replace(":", ".")

    def around(self, original: Function, gate: Gate = lambda call: call()) -> Function:
        """The function that takes the place of ``original``."""
        if not self.makes:
            ours = functools.partial(self.replacement, original) if self.wraps else self.replacement
            return _either(ours, original, gate)

        @functools.wraps(original)
        def make(*args: Any, **kwargs: Any) -> Any:
            theirs = original(*args, **kwargs)
            ours = self.replacement(theirs)
            return theirs if ours is None else _either(ours, theirs, gate)

        return make


def _either(ours: Function, theirs: Function, gate: Gate) -> Function:
    @functools.wraps(theirs)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        result = gate(functools.partial(ours, *args, **kwargs))
        is_left = result is NotImplemented or isinstance(result, Declined)
        return theirs(*args, **kwargs) if is_left else result

    hosts_versions[hooked] = theirs
    return hooked
