"""A virtual environment outside the checkout, driven as a user would drive it."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

UV = Path(sys.executable).with_name("uv")
TIMEOUT = 900  # A primitive on the wrong MLX hangs, so nothing may wait for ever.


def run(command, *, cwd, check=True, **variables):
    """Run a list of arguments, or a string through the shell, with none of our settings."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("MLX_COMMIT_", "PYTHON", "VIRTUAL_ENV", "MAKE"))
    }
    result = subprocess.run(
        command if isinstance(command, str) else list(map(str, command)),
        shell=isinstance(command, str),
        cwd=cwd,
        env=inherited | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert not (check and result.returncode), f"{command}\n{result.stdout}\n{result.stderr}"
    return result


class Environment:
    """Made and filled by `installer`, pip or uv. One made by uv has no pip."""

    def __init__(self, folder, installer):
        self.folder, self.installer = folder, installer
        self.python = folder / "bin" / "python"
        self.site_packages = Path(sysconfig.get_path("platlib", "venv", {"platbase": folder}))
        self.variables = {"PATH": f"{os.environ['PATH']}{os.pathsep}{UV.parent}"}
        seed = ["--seed"] if installer == "pip" else []
        run([UV, "venv", "--python", sys.executable, *seed, folder], cwd=folder.parent)

    def run(self, command, **options):
        return run(command, cwd=self.folder, **self.variables | options)

    def uv(self, action, *arguments):
        self.run([UV, "pip", action, "--python", self.python, *arguments])

    def install(self, *arguments):
        if self.installer == "uv":
            self.uv("install", *arguments)
        else:
            self.run([self.python, "-m", "pip", "install", *arguments])

    def install_mlx(self, version):
        self.install(f"mlx[cpu]=={version}")

    def command(self, *arguments, **options):
        return self.run([self.folder / "bin" / "mlx-commit", *arguments], **options)

    def doctor(self):
        return json.loads(self.command("doctor", "--json").stdout)
