"""Each planted bug gets its own diagnosis, and the kernel that it was planted in gets none."""

import mlx.core as mx
import pytest

from tests.metal_sim import KernelError
from tests.metal_sim.small_kernels import launch

# Twice over, each thread adds the other simdgroup's sum to its value.
CONTROL = """
threadgroup float sums[2];
uint group = simdgroup_index_in_threadgroup;
float value = x[i];
for (int round = 0; round < 2; ++round) {
  float sum = simd_sum(value);
  if (i % 32 == 0) { sums[group] = sum; }
  threadgroup_barrier(mem_flags::mem_threadgroup); // written
  value += sums[1 - group];
  threadgroup_barrier(mem_flags::mem_threadgroup); // read
}
y[i] = value;
"""
WRITTEN = "threadgroup_barrier(mem_flags::mem_threadgroup); // written"
READ = "threadgroup_barrier(mem_flags::mem_threadgroup); // read"
UNORDERED = "uninitialised read of `sums`"

# The mode that finds it, the text to replace, its replacement, and the diagnosis.
BUGS = {
    "read past an input": ("sanitize", "x[i]", "x[i + 1]", "(?s)READ of size 4.*heap-buffer-overf"),
    "write past an output": ("sanitize", "y[i]", "y[i + 1]", "(?s)WRITE of size 4.*heap-buffer-ov"),
    "threadgroup index": ("sanitize", "1 - group", "2 - group", "index 2 out of bounds"),
    "float to int": ("sanitize", "x[i]", "int(x[i] * 1e10f)", "outside the range"),
    "missing barrier": ("race", WRITTEN, "", UNORDERED),
    "barrier on other memory": (
        "race",
        WRITTEN,
        WRITTEN.replace("mem_threadgroup", "mem_device"),
        "race: read after write of `sums`",
    ),
    "simdgroup barrier": (
        "race",
        WRITTEN,
        WRITTEN.replace("threadgroup_", "simdgroup_"),
        UNORDERED,
    ),
    "reuse with no barrier": ("race", READ, "", "race: read after write of `sums`"),
    "write after read": (
        "race",
        READ,
        f"if (i == 0) sums[0] = 0; {READ}",
        "race: write after read of `sums`",
    ),
    "every lane writes": ("race", "i % 32 == 0", "true", "race: write after write of `sums`"),
    "uninitialised": ("race", "i % 32 == 0", "i == 0", "uninitialised read of `sums` at byte 4"),
    "unwritten output": ("race", "y[i]", "if (i != 5) y[i]", "unwritten output: `y` at byte 20"),
    "divergent simd": ("fast", "simd_sum(value)", "i % 2 ? simd_sum(value) : 0", "divergent simd"),
    "divergent barrier": ("fast", READ, f"if (group) {READ}", "divergent barrier"),
    "early return": ("fast", "float value", "if (i == 63) return; float value", "divergent simd"),
    "shuffle": ("fast", "simd_sum(value)", "simd_shuffle(value, 32)", "inactive lane 32"),
    "threadgroup memory": ("fast", "sums[2]", "sums[8193]", "exceeds 32768 bytes"),
}


@pytest.mark.parametrize("mode", ["sanitize", "race", "fast"])
def test_the_control_kernel_is_right(mode):
    expected = mx.arange(64, dtype=mx.float32).reshape(2, 32)
    for _ in range(2):
        expected += expected.sum(axis=1, keepdims=True)[::-1]
    assert launch(CONTROL, modes=[mode]).tolist() == expected.flatten().tolist()


@pytest.mark.parametrize(("mode", "old", "new", "diagnosis"), BUGS.values(), ids=BUGS)
def test_finds(mode, old, new, diagnosis):
    assert CONTROL.count(old) == 1
    output = launch(CONTROL.replace(old, new), modes=[mode])
    with pytest.raises(KernelError, match=diagnosis):
        mx.eval(output)


def test_finds_a_race_between_threadgroups_despite_a_barrier():
    body = "y[i] = x[i]; threadgroup_barrier(mem_flags::mem_device); if (i == 0) y[63] = 0;"
    assert launch(body)[63].item() == 0
    with pytest.raises(KernelError, match=r"write after write of `y`.*across threadgroups"):
        mx.eval(launch(body, threadgroup=(32, 1, 1)))


COUNTER = """
threadgroup atomic_uint count;
if (i == 0) { atomic_store_explicit(&count, 0, memory_order_relaxed); }
threadgroup_barrier(mem_flags::mem_threadgroup);
uint ticket = atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);
"""


def test_finds_an_output_that_depends_on_the_order_of_threads():
    with pytest.raises(KernelError, match="`y` differs between modes sanitize and race"):
        mx.eval(launch(COUNTER + "y[i] = ticket;"))


def test_finds_a_plain_read_among_atomic_writes():
    with pytest.raises(KernelError, match="race: write after read of `count`"):
        mx.eval(launch(COUNTER + "y[i] = *(threadgroup uint*)&count;"))


def test_finds_an_atomic_that_was_never_stored():
    with pytest.raises(KernelError, match="uninitialised read of `count`"):
        mx.eval(launch(COUNTER.replace("i == 0", "false") + "y[i] = 0;"))


def test_finds_an_uninitialised_local():
    with pytest.raises(KernelError, match="`y` differs between modes"):
        mx.eval(launch("float a[2]; a[0] = 1; y[i] = a[i % 2];"))
