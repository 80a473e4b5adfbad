"""Check the hosts, and keep track of the patches that are in force."""

import importlib
import threading
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from mlx_commit.integrations.patching import ranks, swaps
from mlx_commit.integrations.patching.checks import find_faults
from mlx_commit.integrations.patching.hook import Hook
from mlx_commit.integrations.patching.parts import (
    DIFFUSION_MODELS,
    DRAFTS,
    PARTS,
    SPARSE_DIFFUSION_GEMMA,
    TESTED_VERSIONS,
    parts_named,
)


class HostChangedError(RuntimeError):
    """The installed host does not behave like the code that the replacements were written for."""


class Patch:
    """What ``patch`` returns. Leaving it as a context manager undoes it.

    Attributes:
        models: The model types, and the other parts of the hosts, that it covers.
        functions: The full names of the functions that it replaces.
        skipped: Why each other function that it would have replaced is still the host's.
        served: How many calls our kernels have served so far, by function.
        declined: How many were left to the host's own code, by reason.
        drafted: Of the loops that draft, the "tokens", each request's "passes", and how many
            tokens were "guessed" and "kept".
    """

    def __init__(
        self,
        models: tuple[str, ...],
        hooks: Iterable[Hook] = (),
        skipped: dict[str, str] | None = None,
    ) -> None:
        self._hooks = tuple(dict.fromkeys(hooks))
        self.models = models
        self.functions = tuple(hook.name for hook in self._hooks)
        self.skipped = skipped or {}
        self.served: Counter[str] = Counter()
        self.declined: Counter[str] = Counter()
        self.drafted: Counter[str] = Counter()

    @property
    def active(self) -> bool:
        return self in _active

    def undo(self) -> None:
        """Give the host its functions back, apart from those that another patch still covers."""
        with _lock:
            _enforce([other for other in _active if other is not self])

    def __enter__(self) -> Self:
        if not self.active:
            raise RuntimeError("[patch] This patch has been undone. Call patch() again.")
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Patch(models={self.models}, functions={self.functions}, active={self.active})"


_lock = threading.RLock()
_active: list[Patch] = []  # Oldest first.


def patch(
    *models: str,
    self_conditioning: Literal["exact", "sparse"] = "exact",
    strict: bool | None = None,
    drafts: bool = False,
) -> Patch:
    """Put the fused ops under mlx-lm or mlx-vlm, for models loaded already or later.

    The change is process-wide. Patches may nest or overlap: a function stays replaced until
    every patch that covers it is undone. One warning names whatever had to be skipped.

    Args:
        models: "mlx_lm", "mlx_vlm", or parts of the latter: "mlx_vlm.sampling" and the model types
            "diffusion_gemma", "llada2_moe" and "nemotron_labs_diffusion". Default: those three.
        self_conditioning: "sparse" approximates DiffusionGemma's expected embedding, which saves
            a product as large as the head. The newest patch of that model decides.
        strict: Raise for a part that cannot be patched, instead of leaving it as it is with a
            warning. Default: if anything is named.
        drafts: mlx-lm's loops also check guesses from each request's own text, where that pays.

    Raises:
        HostChangedError: A function behaves differently from its replacement. Nothing is patched.
    """
    names = _checked_names(models)
    hooks = {name: PARTS[name].hooks for name in names}
    if self_conditioning not in ("exact", "sparse"):
        raise ValueError(
            f'[patch] self_conditioning must be "exact" or "sparse", not {self_conditioning!r}.'
        )
    if self_conditioning == "sparse":
        if "diffusion_gemma" not in names:
            raise ValueError('[patch] self_conditioning is for "diffusion_gemma". Name that too.')
        hooks["diffusion_gemma"] = SPARSE_DIFFUSION_GEMMA
    if drafts:
        if "mlx_lm" not in names:
            raise ValueError('[patch] drafts is for "mlx_lm". Name that too.')
        hooks["mlx_lm"] += DRAFTS
    for name in names:
        _import_host(PARTS[name].host)
    required = {hook for name in names for hook in hooks[name] if not hook.optional}
    if ranks.is_distributed():  # Ranks that drew differently would diverge without a word.
        hooks = {name: (*hooks[name], ranks.HOOKS[PARTS[name].host]) for name in names}
        required.update(ranks.HOOKS.values())

    with _lock:
        faults = find_faults(dict.fromkeys(hook for name in names for hook in hooks[name]))
        blocking = required.intersection(faults)
        intact = [name for name in names if blocking.isdisjoint(hooks[name])]
        if faults:
            _report(hooks, intact, faults, blocking, bool(models) if strict is None else strict)
        result = Patch(
            tuple(intact),
            [hook for name in intact for hook in hooks[name] if hook not in faults],
            {hook.name: why for hook, why in faults.items()},
        )
        try:
            _enforce([*_active, result])
        except BaseException:
            result.undo()
            raise
    return result


def unpatch() -> None:
    """Undo every patch, those whose handle was lost included."""
    with _lock:
        _enforce([])


def _enforce(patches: list[Patch]) -> None:
    _active[:] = patches
    swaps.install_only(
        [
            (hook, swaps.Counts(x.served, x.declined, x.drafted))
            for x in patches
            for hook in x._hooks
        ]
    )


def _checked_names(models: tuple[str, ...]) -> list[str]:
    for model in models:
        if not parts_named(model):
            raise ValueError(
                f"[patch] Unknown model type {model!r}. Name any of mlx_vlm, {', '.join(PARTS)}, "
                "or none for the last three."
            )
    return list(dict.fromkeys(x for name in models or DIFFUSION_MODELS for x in parts_named(name)))


def _import_host(host: str) -> None:
    try:
        importlib.import_module(host)
    except ImportError as error:
        raise ImportError(
            f"[patch] {host.replace('_', '-')} cannot be imported ({error}). "
            'Run: pip install "mlx-commit[models]"'
        ) from error


def _report(
    hooks: dict[str, tuple[Hook, ...]],
    intact: list[str],
    faults: dict[Hook, str],
    blocking: set[Hook],
    strict: bool,
) -> None:
    """One error or warning for all the faults."""
    changed = [name for name in hooks if name not in intact]
    refuses = strict and changed
    patched = {hook for name in intact for hook in hooks[name] if not refuses}
    lines = {
        hook: f"  {hook.name} {why}." + (f" You lose {hook.gain}." if hook.optional else "")
        for hook, why in faults.items()
        if hook in blocking or hook in patched
    }
    hosts = dict.fromkeys(PARTS[x].host for x in hooks if not lines.keys().isdisjoint(hooks[x]))
    loaded = " and ".join(
        f"{x.replace('_', '-')} {importlib.import_module(x).__version__}" for x in hosts
    )
    pins = " ".join(f'"{x.replace("_", "-")}=={TESTED_VERSIONS[x]}"' for x in hosts)
    details = "\n".join(
        [
            f"{loaded}, as loaded, differs from what mlx-commit was written for.",
            *lines.values(),
            f"Run: pip install {pins}, or remove what else patches it",
        ]
    )
    if refuses:
        rest = f", or patch only the rest: patch({', '.join(map(repr, intact))})" if intact else ""
        raise HostChangedError(f"[patch] Nothing was patched: {details}{rest}")
    left = ", ".join(changed) or "some functions"
    warnings.warn(f"[patch] Left {left} unpatched: {details}", RuntimeWarning, 3)
