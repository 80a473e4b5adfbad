"""The host's share of a first-use check. The native CPU backend stands in for the GPU."""

import subprocess
import sys

import pytest

from mlx_commit.contract import KERNELS

LIMIT = 0.3
# In a new process, so that no sample is cached.
CHECK = """
import sys, time
import mlx.core as mx
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.selfcheck import find_fault, usual_variant
from mlx_commit.contract import KERNELS

kernel = KERNELS[sys.argv[1]]
start = time.perf_counter()
fault = find_fault(
    lambda *call: BACKENDS["cpu"].launch(kernel, *call, mx.cpu, True), usual_variant(kernel)
)
print(time.perf_counter() - start)
sys.exit(fault)
"""


@pytest.mark.target
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("name", KERNELS)
def test_first_use_check(target, name):
    seconds = float(subprocess.check_output([sys.executable, "-c", CHECK, name]))
    target(f"first-use check of {name}, cold", seconds, at_most=LIMIT, unit=" s")
