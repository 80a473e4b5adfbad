"""Real installs, each in a new environment. They take minutes: `make test-install` runs them.

They cover a wheel, an sdist and a git URL with pip and with uv; each MLX release under a build for
another, following the warning's own command; no compiler; an MLX whose headers break the primitive;
and no MLX backend.
"""

import functools
import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.install.environment import UV, Environment, run
from tests.requirements import require_model, require_program

CHECKOUT = Path(__file__).parents[2]
MODEL = "answerdotai/ModernBERT-base"
RELEASES = OLDEST, PREVIOUS, NEWEST = "0.32.3", "0.32.4", "0.32.5"

# For the scenarios that are about which modules get built, and not about the code in them.
QUICK_BUILD = "-DMLX_COMMIT_BASELINE_ONLY=ON -DCMAKE_CXX_FLAGS_RELEASE=-O0"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="MLX on macOS has one backend")


class Sources:
    """The checkout in every form, all made from its sdist, and so from nothing that it lacks."""

    def __init__(self, folder):
        self._folder = folder
        run([UV, "build", "--sdist", "--out-dir", folder, CHECKOUT], cwd=folder)
        (self._archive,) = folder.glob("*.tar.gz")
        run(["tar", "-xzf", self._archive], cwd=folder)
        unpacked = folder / self._archive.name.removesuffix(".tar.gz")
        self.tree = unpacked.rename(folder / "a source tree")
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Snapshot"]):
            run([require_program("git"), *command], cwd=self.tree)
        self.sdist, self.git = (
            self._archive.as_uri(),
            f"git+{self.tree.as_uri()}".replace(":///", "://localhost/"),
        )

    @functools.cached_property
    def wheel(self):
        command = [UV, "build", "--wheel", "--out-dir", self._folder, self._archive]
        run(command, cwd=self._folder, MLX_COMMIT_BUILD_FOR=NEWEST)
        return next(self._folder.glob("*.whl")).as_uri()


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture
def new_environment(tmp_path):
    made = []

    def make(installer, cmake_args=QUICK_BUILD):
        made.append(Environment(tmp_path / f"environment-{len(made)}", installer))
        made[-1].variables["CMAKE_ARGS"] = cmake_args
        return made[-1]

    yield make
    for environment in made:
        shutil.rmtree(environment.folder)


def requirement(url, extras="cpu"):
    return f"mlx-commit[{extras}] @ {url}"


def use_ops(environment):
    """Run the core ops, which must be right. Returns how they ran, and the warnings."""
    script = shutil.copy(Path(__file__).with_name("use.py"), environment.folder)
    result = environment.run([environment.python, "-W", "always", script])
    warnings = [line for line in result.stderr.splitlines() if "Warning:" in line]
    return result.stdout.strip(), warnings


def assert_lazy(environment, version):
    assert use_ops(environment) == ("lazy", [])
    findings = environment.doctor()
    assert findings["native"]["built_for_mlx"] == findings["versions"]["MLX"] == version


def assert_eager(environment, *causes):
    """Returns the command that the one warning offers."""
    path, warnings = use_ops(environment)
    assert path == "eager"
    (warning,) = warnings
    native = environment.doctor()["native"]
    assert native["mode"] == "eager" and warning.endswith(native["remedy"])
    assert all(cause in warning and cause in native["problem"] for cause in causes)
    return warning.rpartition("run: ")[2]


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_main_job_runs_natively(new_environment, sources, installer, form):
    require_model(MODEL)
    environment = new_environment(installer, cmake_args="")
    if installer == "pip":
        # uv links the gigabyte of model libraries in seconds. pip still brings MLX and builds.
        environment.uv("install", requirement(sources.wheel, "cpu,models"))
        environment.uv("uninstall", "mlx-commit", "mlx", "mlx-cpu", "mlx-metal")
    environment.install(requirement(getattr(sources, form), "cpu,models"))

    text = "The capital [MASK] France is [MASK]."
    result = environment.command("fill", text, "--json", MLX_COMMIT_BACKEND="cpu")
    assert json.loads(result.stdout)["text"] == "The capital of France is Paris."
    assert use_ops(environment) == ("lazy", [])


def test_the_commands_for_a_report_need_only_mlx(new_environment, sources):
    environment = new_environment("uv")
    environment.install(requirement(sources.wheel), f"mlx=={NEWEST}")
    assert environment.doctor()["ok"]
    bench = environment.command("bench", "--only", "EntropyBound", "--json")
    assert json.loads(bench.stdout)["results"][0]["agrees"]
    plot = environment.command("bench", "--plot", "times.png", check=False)
    assert plot.returncode == 1 and "[plot]" in plot.stderr and not plot.stdout


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_wheel_outlives_every_other_mlx(new_environment, sources, installer):
    environment = new_environment(installer)
    environment.install(requirement(sources.wheel))
    for version in RELEASES[:-1]:
        environment.install_mlx(version)
        command = assert_eager(environment, NEWEST, version)
    environment.run(command)
    assert_lazy(environment, NEWEST)


@pytest.mark.parametrize(
    ("installer", "form", "version"),
    [("pip", "git", OLDEST), ("uv", "git", PREVIOUS), ("uv", "sdist", OLDEST)],
)
def test_after_a_downgrade_the_warning_rebuilds(new_environment, sources, installer, form, version):
    environment = new_environment(installer)
    environment.install(requirement(getattr(sources, form)))
    environment.install_mlx(version)
    environment.run(assert_eager(environment, version))
    assert_lazy(environment, version)


def test_pip_builds_for_the_installed_mlx_and_again_after_an_upgrade(new_environment, sources):
    environment = new_environment("pip")
    environment.install_mlx(PREVIOUS)
    environment.install("--editable", sources.tree)
    assert_lazy(environment, PREVIOUS)

    environment.install_mlx(NEWEST)
    environment.run(assert_eager(environment, PREVIOUS, NEWEST))
    assert_lazy(environment, NEWEST)


@linux_only
def test_mlx_upgraded_without_its_backend(new_environment, sources):
    """It either runs or names the fix, depending on how far the two halves of MLX have drifted."""
    environment = new_environment("uv")
    environment.install(requirement(sources.wheel), f"mlx[cpu]=={PREVIOUS}")
    environment.install("--no-deps", f"mlx=={NEWEST}")
    result = environment.run([environment.python, "-c", "import mlx_commit"], check=False)
    if result.returncode:
        assert 'pip install -U "mlx[cpu]"' in result.stderr.splitlines()[-1]
    else:
        assert_eager(environment, PREVIOUS)


@linux_only
def test_without_a_backend_the_import_names_the_extra(new_environment, sources):
    environment = new_environment("pip")
    environment.install(sources.wheel)
    result = environment.run([environment.python, "-c", "import mlx_commit"], check=False)
    error = result.stderr.splitlines()[-1]
    assert error.startswith("ImportError") and "[cpu]" in error and "[cuda12]" in error


@linux_only
def test_without_a_compiler_or_cmake(new_environment, sources, tmp_path):
    environment = new_environment("pip")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "uname").symlink_to(require_program("uname"))
    # CMake searches the system's folders as well as PATH.
    hidden = "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF"
    tools = environment.variables
    environment.variables = {"PATH": str(tmp_path / "bin"), "CMAKE_ARGS": hidden}
    environment.install("--no-cache-dir", requirement(sources.sdist))

    assert use_ops(environment) == ("fallback", [])
    findings = environment.doctor()
    assert (findings["active_backend"], findings["native"]["mode"]) == ("fallback", "missing")
    assert "compiler" in findings["other_backends"]["cpu"]

    environment.variables = tools
    environment.run(findings["native"]["remedy"].rpartition("run: ")[2])
    assert_lazy(environment, findings["versions"]["MLX"])


def test_with_an_mlx_that_the_primitive_does_not_compile_against(new_environment, sources):
    environment = new_environment("pip")
    environment.install(f"mlx[cpu]=={NEWEST}", "scikit-build-core", "nanobind>=3.1,<3.2", "cmake")
    header = environment.site_packages / "mlx/include/mlx/backend/cpu/encoder.h"
    header.write_text(header.read_text().replace("get_command_encoder", "renamed_in_a_release"))
    environment.install("--no-build-isolation", "--no-cache-dir", sources.sdist)
    assert_eager(environment, f"did not compile against MLX {NEWEST}")
