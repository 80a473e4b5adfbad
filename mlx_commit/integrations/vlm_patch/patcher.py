"""Check the host, swap its functions, and swap them back."""

import functools
import pkgutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from mlx_commit.integrations.vlm_patch.fingerprint import fingerprint
from mlx_commit.integrations.vlm_patch.hooks import CHECKED_VERSION, HOOKS, Hook


class HostChangedError(RuntimeError):
    """The installed mlx-vlm is not the code that the replacements were written for."""


class Patch:
    """What ``patch`` returns. Leaving it as a context manager undoes it.

    Attributes:
        models: The model types that it covers.
        functions: The full names of the functions that it replaces.
    """

    def __init__(self, models: tuple[str, ...]) -> None:
        self.models = models
        self.functions = tuple(
            hook.name for model in models for hook in HOOKS[model] if hook.replacement
        )

    @property
    def active(self) -> bool:
        return self in _active

    def undo(self) -> None:
        """Give the host its functions back, apart from those that another patch still covers."""
        with _lock:
            _active.discard(self)
            _restore_unused()

    def __enter__(self) -> Self:
        if not self.active:
            raise RuntimeError("[patch] This patch has been undone. Call patch() again.")
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Patch(models={self.models}, functions={self.functions}, active={self.active})"


_lock = threading.Lock()
_active: set[Patch] = set()
_restorers: dict[str, ExitStack] = {}  # One for each model type that is patched now.


def patch(*models: str) -> Patch:
    """Put the fused ops under mlx-vlm's diffusion models, loaded already or later.

    The change is process-wide. Patches may nest or overlap: a model type stays patched until
    every patch that covers it is undone.

    Args:
        models: Any of "diffusion_gemma", "llada2_moe" and "nemotron_labs_diffusion". Default: all.

    Raises:
        HostChangedError: A function differs from the one that was checked. Nothing is patched.
    """
    for model in models:
        if not isinstance(model, str) or model not in HOOKS:
            raise ValueError(
                f"[patch] Unknown model type {model!r}. Name any of {', '.join(HOOKS)}, or none "
                "for all of them."
            )
    result = Patch(tuple(dict.fromkeys(models or HOOKS)))
    with _lock:
        missing = [model for model in result.models if model not in _restorers]
        _check_host(missing)
        try:
            for model in missing:
                _install(model)
            _active.add(result)
        finally:
            _restore_unused()
    return result


def unpatch() -> None:
    """Undo every patch, those whose handle was lost included."""
    with _lock:
        _active.clear()
        _restore_unused()


def _check_host(models: list[str]) -> None:
    try:
        import mlx_vlm
    except ImportError as error:
        raise ImportError(
            f'[patch] mlx-vlm cannot be imported ({error}). Run: pip install "mlx-commit[models]"'
        ) from error

    faults = {
        model: found
        for model in models
        if (found := [f"{hook.name} {fault}" for hook in HOOKS[model] if (fault := _fault(hook))])
    }
    if not faults:
        return
    advice = f'Run: pip install "mlx-vlm=={CHECKED_VERSION}", or remove what else patches it'
    if intact := [repr(model) for model in models if model not in faults]:
        advice += f", or patch only the rest: patch({', '.join(intact)})"
    raise HostChangedError(
        f"[patch] Nothing was patched: mlx-vlm {mlx_vlm.__version__}, as loaded, differs from the "
        f"{CHECKED_VERSION} release that mlx-commit was checked against.\n"
        + "".join(f"  {line}\n" for lines in faults.values() for line in lines)
        + advice
    )


def _fault(hook: Hook) -> str | None:
    try:
        function = pkgutil.resolve_name(hook.path)
    except (ImportError, AttributeError) as error:
        return f"is missing ({error})"
    try:
        return None if fingerprint(function) == hook.fingerprint else "has changed"
    except (AttributeError, OSError, SyntaxError):
        return "has been replaced, or has no source to check"


def _install(model: str) -> None:
    restorer = _restorers[model] = ExitStack()
    for hook in HOOKS[model]:
        if hook.replacement is None:
            continue
        attribute = hook.name.rpartition(".")[2]
        owner = pkgutil.resolve_name(hook.path.removesuffix(attribute).rstrip("."))
        original = getattr(owner, attribute)
        restorer.callback(setattr, owner, attribute, original)
        setattr(
            owner, attribute, _wrap(original, hook.replacement) if hook.wraps else hook.replacement
        )


def _wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    # `functools.partial` would not bind as a method.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return wrapper


def _restore_unused() -> None:
    for model in _restorers.keys() - {model for held in _active for model in held.models}:
        _restorers.pop(model).close()
