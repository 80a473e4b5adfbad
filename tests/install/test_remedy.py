"""The loader's advice for each kind of install. scenarios.py follows it for real."""

import json
import shlex
import sys

import pytest

from mlx_commit.backends import native, rebuilding


@pytest.fixture
def remedy(monkeypatch):
    def advise(origin, installer="pip", mlx="0.32.3", backend="mlx-cuda-12"):
        records = {
            ("mlx-commit", "direct_url.json"): json.dumps(origin) if origin else "",
            ("mlx-commit", "INSTALLER"): f"{installer}\n",
            (backend, "RECORD"): "present",
        }
        monkeypatch.setattr(rebuilding, "_record", lambda *key: records.get(key, ""))
        monkeypatch.setattr(rebuilding, "MLX_VERSION", mlx)
        monkeypatch.setattr(rebuilding, "built_for", lambda: "0.32.5")
        return shlex.split(rebuilding.remedy().rpartition("run: ")[2])

    return advise


def test_a_git_install_rebuilds_the_same_commit_for_this_mlx(remedy):
    vcs = {"vcs": "git", "commit_id": "abc123", "requested_revision": "main"}
    words = remedy({"url": "https://example.invalid/x y.git", "vcs_info": vcs, "subdirectory": "y"})
    assert words[:4] == ["MLX_COMMIT_BUILD_FOR=0.32.3", sys.executable, "-m", "pip"]
    assert words[-1] == "mlx-commit @ git+https://example.invalid/x%20y.git@abc123#subdirectory=y"
    assert "--no-deps" in words


def test_an_editable_install_stays_editable(remedy, tmp_path):
    folder = tmp_path / "it's a $folder"
    folder.mkdir()
    words = remedy({"url": folder.as_uri(), "dir_info": {"editable": True}}, "uv")
    assert words[1:6] == ["uv", "pip", "install", "--python", sys.executable]
    assert words[-2:] == ["--editable", str(folder)]


@pytest.mark.parametrize(
    "origin", [None, {"url": "https://example.invalid/x.whl"}, {"url": "file:///no/such/folder"}]
)
def test_without_a_source_it_offers_the_old_mlx_with_its_backend(remedy, origin):
    assert remedy(origin)[-1] == "mlx[cuda12]==0.32.5"
    assert remedy(origin, backend="mlx-metal")[-1] == "mlx==0.32.5"


def test_an_mlx_built_from_source_is_built_against_in_place(remedy, tmp_path):
    words = remedy({"url": tmp_path.as_uri()}, mlx="0.33.0.dev20270101+abc")
    assert "--no-build-isolation" in words and "nanobind" in words


def test_a_primitive_for_another_mlx_is_never_imported(monkeypatch):
    monkeypatch.setattr(native, "built_for", lambda: "0.1.0")
    monkeypatch.setattr(native, "import_module", pytest.fail)
    module, problem = native.primitive.__wrapped__()
    assert module is None and "0.1.0" in problem and native.MLX_VERSION in problem
