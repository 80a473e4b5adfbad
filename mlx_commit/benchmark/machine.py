"""The versions and the hardware that a report should name."""

import os
import platform
from typing import Any

import mlx.core as mx

import mlx_commit
from mlx_commit.backends.native import MLX_VERSION


def describe() -> dict[str, Any]:
    system = f"macOS {release}" if (release := platform.mac_ver()[0]) else platform.system()
    return {
        "versions": {
            "mlx-commit": mlx_commit.__version__,
            "MLX": MLX_VERSION,
            "Python": platform.python_version(),
        },
        "system": f"{system} {platform.machine()}",
        "cores": os.cpu_count(),
        "device": {"type": mx.default_device().type.name, **mx.device_info()},
    }


def summary() -> str:
    facts = describe()
    device = facts["device"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    size = device.get("memory_size") or device.get("total_memory")
    memory = f", {size / 2**30:.0f} GiB" if size else ""
    return (
        f"{versions} on {device.get('device_name', 'an unnamed device')} "
        f"({device['type']}{memory}), {facts['cores']} CPU cores, {facts['system']}"
    )
