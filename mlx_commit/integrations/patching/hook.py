"""One function of a host, what replaces it, and how to tell that the two agree."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Function: TypeAlias = Callable[..., Any]
# Calls the function that it is given on small inputs, and yields arrays or `Draws`.
Probe: TypeAlias = Callable[[Function], Iterable[Any]]


@dataclass(frozen=True, eq=False)
class Hook:
    """A replacement takes the host's arguments, and returns NotImplemented to leave it a call.

    Attributes:
        path: The host's function, as ``pkgutil.resolve_name`` reads it.
        probe: For a small, pure function. Both versions must give it the same results.
        fingerprints: For code that no probe can run: the digest of each function, by path, whose
            inner workings the replacement relies on.
        wraps: The replacement gets the host's function as its first argument.
        optional: A host that fails this hook's checks is patched without it.
    """

    path: str
    replacement: Function
    probe: Probe | None = None
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    wraps: bool = False
    optional: bool = False

    @property
    def name(self) -> str:
        return self.path.replace(":", ".")

    def around(self, original: Function, enabled: Callable[[], bool] = lambda: True) -> Function:
        """The function that takes the place of ``original``."""
        ours = functools.partial(self.replacement, original) if self.wraps else self.replacement

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            result = ours(*args, **kwargs) if enabled() else NotImplemented
            return original(*args, **kwargs) if result is NotImplemented else result

        return hooked
