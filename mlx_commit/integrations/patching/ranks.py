"""Each rank of a distributed server draws for itself, so all must be patched alike."""

import os
import zlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx

import mlx_commit
from mlx_commit.integrations.patching import swaps
from mlx_commit.integrations.patching.fingerprint import expressions
from mlx_commit.integrations.patching.hook import Function, Hook

# What tells a process its rank, under MLX's own backends and under MPI.
_RANK_VARIABLES = "MLX_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"
_GENERATE = "mlx_lm.server:ResponseGenerator._generate"
_INFO = "mlx_vlm.server.distributed:DistributedWorker.info"


def is_distributed() -> bool:
    """Asking MLX would connect the ranks, before the host has chosen how."""
    return any(name in os.environ for name in _RANK_VARIABLES)


def _signature(host: str) -> int:
    """Equal on two ranks if they draw alike."""
    paths = sorted(path for path in swaps.installed() if path.startswith(host))
    return zlib.crc32(repr((mlx_commit.__version__, mlx_commit.active_backend(), paths)).encode())


def load_default(original: Function, /, self: Any) -> None:
    """mlx-lm's ranks sum their random keys next, so an unpatched one adds its key to our sum."""
    original(self)
    if (ranks := mx.distributed.init().size()) == 1:
        return
    own = mx.full(2, mx.array(_signature("mlx_lm"), mx.uint32))
    if not mx.array_equal(mx.distributed.all_sum(own), own * ranks):
        raise RuntimeError(
            "[patch] The ranks are not patched alike, and would draw different tokens. Start every "
            "one with `mlx-commit run`, from the same release and on the same backend."
        )


def worker_info(original: Function, /, self: Any) -> Any:
    """mlx-vlm's coordinator refuses workers whose fingerprints differ."""
    info = original(self)
    return info | {"fingerprint": f"{info['fingerprint']}+mlx-commit-{_signature('mlx_vlm'):08x}"}


def _check_start_up() -> str | None:
    """Read, and not run: a trial would talk to the other ranks, and log as the server."""
    load, first_sum = "self.model_provider.load_default(", "mx.distributed.all_"
    found = expressions(swaps.hosts_own(_GENERATE))
    steps = [x for x in found if x.startswith((load, first_sum))]
    if steps and steps[0].startswith(load) and any("mx.random.state[0]" in x for x in steps[1:2]):
        return None
    return "no longer runs just before the ranks share their random keys"


def _check_info() -> str | None:
    return None if "'fingerprint'" in expressions(swaps.hosts_own(_INFO)) else "has no fingerprint"


def _hook(path: str, replacement: Function, check: Callable[[], str | None]) -> Hook:
    gain = "the patch in a distributed run, whose ranks could not be compared"
    return Hook(path, replacement, check=check, wraps=True, optional=True, gain=gain, counted=False)


LM_HOOK = _hook("mlx_lm.server:ModelProvider.load_default", load_default, _check_start_up)
VLM_HOOK = _hook(_INFO, worker_info, _check_info)
HOOKS = {"mlx_lm": LM_HOOK, "mlx_vlm": VLM_HOOK}
