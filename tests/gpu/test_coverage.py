"""The first-use check walks every block, condition and loop of the kernels that a call can."""

import re
from collections import Counter

import mlx.core as mx
import pytest

from mlx_commit.backends.gpu import CUDA, METAL
from mlx_commit.backends.gpu.sources import KERNEL_FOLDER
from mlx_commit.backends.selfcheck import probes, usual_variant, variant_of
from mlx_commit.contract import KERNELS
from mlx_commit.contract.schema import Threads
from tests.gpu.recording import launches, retyped_probes
from tests.gpu.walking import FUNCTION, ON_LOGITS, walked

each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)

SOURCES = [path for path in KERNEL_FOLDER.rglob("*.h") if path.name != CUDA.prelude]
LOOP = re.compile(r"\b(?:for|while) \(")
UNPROBED = {
    # It takes over 65535 rows. test_launches.py runs it with a smaller limit.
    "bodies/open_launch.h: at.row >= launch.rows [true]",
    "bodies/open_launch.h: if (at.row >= launch.rows) { [runs]",
    # These keep writes in bounds if rounding ever makes more picks than the slots allow for.
    "bodies/pick_tokens.h: slot < count [false]",
    "bodies/pick_tokens.h: own_slot < count [false]",
    # These repeat only in the smaller threadgroups of `mlx-commit bench`, whose checks walk them.
    "bodies/narrow_nucleus.h: for (int bin = at.index; bin < mc::kPartBins; bin += at.group_size) { [repeats]",  # noqa: E501
    "partials.h: for (int bin = group.index; bin < kPartBins; bin += group.size) { [repeats]",
}
# What one kernel cannot reach of the statements that it shares with others.
UNREACHABLE = {
    "sum_quantized_rows": {"bodies/write_sums.h: first + i < launch.width [false]"},  # whole words
}
# The variants that hold the code for other types than the usual ones.
OTHER_TYPES = [
    ("top_tokens", mx.float32, mx.int32),
    ("top_tokens", mx.float16, mx.int32),
    ("stop_lengths", mx.float32, mx.uint64),
]
# Finding a row, and its strided, unaligned and ragged tiles.
ADDRESSING = "strided", "entry_number"
LOADS = "row.step == 1", "is_aligned(row.logits)", "start + kTile <= row.vocab"


def missed(counts, wanted=lambda step: True):
    return {str(step) for step, count in counts.items() if not count and wanted(step)}


def test_some_kernel_walks_each_step_of_every_file():
    variants = [*map(usual_variant, KERNELS.values())]
    for name, *types in OTHER_TYPES:
        *_, last = retyped_probes(KERNELS[name], *types)
        variants.append(variant_of(KERNELS[name], *last))
    total = Counter()
    for variant in variants:
        for counts in walked(variant).values():
            total.update(counts)
    assert missed(total) == UNPROBED

    loops = sum(len(LOOP.findall(path.read_text())) for path in SOURCES)
    assert sum(step.outcome == "repeats" for step in total) == loops
    # A template that nothing instantiates has no steps to miss.
    measured = {(step.file, step.function) for step in total}
    for path in SOURCES:
        assert {(path.name, name) for name in FUNCTION.findall(path.read_text())} <= measured


@each_kernel
def test_a_kernel_walks_its_whole_body_and_those_of_its_stages(kernel):
    stages = walked(usual_variant(kernel))
    found = missed(stages[kernel.name], lambda step: step.file.startswith("bodies/"))
    for name, counts in stages.items():
        assert any(step.file.startswith("bodies/") for step in counts)
        found |= missed(counts, lambda step, name=name: step.file == f"bodies/{name}.h")
    assert found - UNPROBED == UNREACHABLE.get(kernel.name, set())


@pytest.mark.parametrize("name", ON_LOGITS)
def test_every_launch_on_logits_walks_the_paths_of_real_calls(name):
    for stage, counts in walked(usual_variant(KERNELS[name])).items():
        called = {step.function for step, count in counts.items() if count}

        def is_real(step, called=called):
            over_tiles = step.outcome == "repeats" and "tile" in step.code
            is_path = step.function in ADDRESSING or step.code in LOADS or over_tiles
            return is_path and step.function in called

        assert set(ADDRESSING) <= called
        assert "load_logits" not in called or set(LOADS) <= {step.code for step in counts}
        assert not missed(counts, is_real), stage


@each_kernel
def test_some_probe_gives_a_row_several_threadgroups_wherever_a_call_can(kernel):
    stages, spread = set(), set()
    for operands, settings in probes(usual_variant(kernel)):
        stages |= {kernel, *kernel.work.stages(operands, settings)}
        recorded = launches(METAL, kernel, operands, settings)
        spread |= {x.name for x in recorded if x.grid[0] > x.threadgroup[0]}
    single = Threads.SIMDGROUP, Threads.THREADGROUP
    assert spread == {f"mlx_commit_{x.name}" for x in stages if x.work.threads not in single}
