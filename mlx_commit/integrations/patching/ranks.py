"""Each rank of a distributed server draws for itself, so all must be patched alike."""

import zlib
from typing import Any

import mlx.core as mx

import mlx_commit
from mlx_commit.integrations.patching import swaps
from mlx_commit.integrations.patching.hook import Function, Hook


def _signature(host: str) -> int:
    """Equal on two ranks if they draw alike."""
    paths = sorted(path for path in swaps.installed() if path.startswith(host))
    return zlib.crc32(repr((mlx_commit.__version__, mlx_commit.active_backend(), paths)).encode())


def load_default(original: Function, /, self: Any) -> None:
    """mlx-lm's ranks sum their random keys next, so an unpatched one adds its key to our sum."""
    original(self)
    if not self.is_distributed:
        return
    own = mx.full(2, mx.array(_signature("mlx_lm"), mx.uint32))
    if not mx.array_equal(mx.distributed.all_sum(own), own * mx.distributed.init().size()):
        raise RuntimeError(
            "[patch] The ranks are not patched alike, and would draw different tokens. Start every "
            "one with `mlx-commit run`, from the same release and on the same backend."
        )


def worker_info(original: Function, /, self: Any) -> Any:
    """mlx-vlm's coordinator refuses workers whose fingerprints differ."""
    info = original(self)
    return info | {"fingerprint": f"{info['fingerprint']}+mlx-commit-{_signature('mlx_vlm'):08x}"}


def _hook(path: str, replacement: Function, fingerprints: dict[str, str]) -> Hook:
    return Hook(path, replacement, None, fingerprints, wraps=True, optional=True, counted=False)


LM_HOOK = _hook(
    "mlx_lm.server:ModelProvider.load_default",
    load_default,
    {"mlx_lm.server:ResponseGenerator._generate": "792f1b73f02681ef"},
)
_INFO = "mlx_vlm.server.distributed:DistributedWorker.info"
VLM_HOOK = _hook(_INFO, worker_info, {_INFO: "13f95597149d05f4"})
