"""The timing script for a GPU host runs from end to end."""

import dataclasses
from unittest import mock

import pytest

from bench import gpu_targets
from mlx_commit import use_backend
from mlx_commit.backends.gpu import METAL
from tests.gpu.simulated import simulated_metal


def test_a_dry_run_reports_every_target(capsys):
    with simulated_metal(("fast",)) as simulator, use_backend("metal"):

        def make_kernel(name, inputs, outputs, source):
            # The simulator refuses a kernel that leaves its outputs unwritten.
            kernel = simulator.metal_kernel(name, inputs, outputs, "thread_position_in_grid;")
            return lambda **launch: kernel(**launch, init_value=0)

        dialect = dataclasses.replace(METAL, make_kernel=make_kernel)
        with (
            mock.patch.object(gpu_targets, "METAL", dialect),
            mock.patch.object(gpu_targets, "torch_seconds", return_value=1.0),
        ):
            assert gpu_targets.main(["--dry-run"]) == 0
    assert capsys.readouterr().out.count(" dry run\n") == 8
    assert {"empty_step", "mlx_commit_commit_step"} <= set(simulator.launches)


def test_it_refuses_to_time_another_backend(capsys):
    with use_backend("fallback"), pytest.raises(SystemExit):
        gpu_targets.main([])
    assert "not a GPU" in capsys.readouterr().err
