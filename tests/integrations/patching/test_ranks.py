"""The ranks of a distributed server must be patched alike. As a module, this is one rank."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx

from mlx_commit import patch
from tests.distributed.test_sharded import LOOPBACK, free_ports


def start_up():
    """What mlx-lm's server does before its first request, with no model to load."""
    from mlx_lm import server

    paths = dict.fromkeys(["model", "adapter_path", "draft_model", "chat_template"])
    provider = server.ModelProvider(
        SimpleNamespace(**paths, pipeline=False, trust_remote_code=False)
    )
    generator = SimpleNamespace(model_provider=provider, prompt_cache=None)
    vars(generator).update(_is_distributed=True, _stop=True)
    try:
        server.ResponseGenerator._generate(generator)
    except RuntimeError as error:
        return str(error)
    return f"drew {mx.random.uniform().item()}"


def test_mlx_lms_server_starts_only_if_every_rank_is_patched(tmp_path):
    launcher = Path(sys.executable).with_name("mlx.launch")
    options = f"-n 2 --backend ring --hosts {LOOPBACK} --starting-port {free_ports(2)}"
    command = [launcher, *options.split(), "--", sys.executable, "-m", __name__, tmp_path]
    root = Path(__file__).parents[3]
    subprocess.run(command, cwd=root, input=b"", capture_output=True, timeout=180, check=True)
    first, second = ((tmp_path / str(rank)).read_text().splitlines() for rank in range(2))
    assert first[0] == second[0] and first[0].startswith("drew")
    assert "not patched alike" in first[1]


def test_a_patched_worker_of_mlx_vlm_has_another_fingerprint(monkeypatch):
    from mlx_vlm.server.distributed import DistributedWorker

    worker = DistributedWorker.__new__(DistributedWorker)
    vars(worker).update(source_hash="", instance_id="", backend="", group=mx.distributed.init())
    unpatched = worker.info()
    with patch("mlx_vlm.sampling"):
        patched = worker.info()
        monkeypatch.setattr("mlx_commit.__version__", "0.1.0")
        assert worker.info()["fingerprint"] != patched["fingerprint"]
    assert {key for key in unpatched if patched[key] != unpatched[key]} == {"fingerprint"}


if __name__ == "__main__":
    rank = int(os.environ["MLX_RANK"])
    applied = patch("mlx_lm")
    alike = start_up()
    if rank:
        applied.undo()
    Path(sys.argv[1], str(rank)).write_text(f"{alike}\n{start_up()}")
