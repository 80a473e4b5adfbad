"""The versions and the hardware that a report should name."""

import os
import platform
from typing import Any

import mlx.core as mx

import mlx_commit


def describe() -> dict[str, Any]:
    system = f"macOS {release}" if (release := platform.mac_ver()[0]) else platform.system()
    return {
        "versions": {
            "mlx-commit": mlx_commit.__version__,
            "MLX": mx.__version__,  # type: ignore[attr-defined]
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
    return (
        f"{versions} on {device.get('device_name', 'an unnamed device')} ({device['type']}), "
        f"{facts['cores']} CPU cores, {facts['system']}"
    )
