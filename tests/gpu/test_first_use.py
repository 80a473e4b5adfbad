"""A kernel that Apple's compiler refuses, or that is wrong on some GPU, never reaches a user."""

import itertools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit.backends import selfcheck
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.selfcheck import usual_variant
from mlx_commit.contract import KERNELS
from tests.gpu.simulated import simulated_backend
from tests.gpu.walking import ON_LOGITS
from tests.metal_sim import Simulator, require_simulator

WRONG_ANSWER = "1 - fused : fused", "fused : 1 - fused"
COMPILE_ERROR = "metal::precise::pow", "metal::precise::power"


@contextmanager
def metal_with(old="", new="", only="", linted=True):
    """Make a new Metal backend the automatic choice, with one edit to all kernels or `only` one."""
    require_simulator()
    simulator = Simulator(("fast",), linted)

    edited = []

    def make_kernel(*, name, source, header, **options):
        if name.endswith(only) and old in header + source:
            edited.append(name)
            source, header = source.replace(old, new), header.replace(old, new)
        return simulator.metal_kernel(name, source=source, header=header, **options)

    with mock.patch.dict(BACKENDS, {"metal": simulated_backend(make_kernel)}, clear=True):
        yield simulator
    assert edited, f"no kernel holds {old!r}"


def confidence(p):
    return mlx_commit.fused_commit_confidence(p, 1 - p)


def probabilities(size=16):
    return mx.linspace(0.1, 0.9, 2 * size).reshape(2, size)


USES = {
    "eager": lambda: confidence,
    "compile": lambda: mx.compile(lambda p: confidence(p)),
    "vmap": lambda: mx.vmap(confidence),
    "grad": lambda: mx.grad(lambda p: (confidence(p) ** 2).sum()),
    "jvp": lambda: lambda p: mx.jvp(confidence, [p], [p])[1][0],
    "nested": lambda: mx.vmap(mx.grad(lambda p: (confidence(p) ** 2).sum())),
}


def expected(use):
    with mlx_commit.use_backend("fallback"):
        return use()(probabilities())


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_sound_kernel_is_checked_once_and_then_serves(use):
    wanted = expected(use)
    with metal_with() as simulator, warnings.catch_warnings(action="error"):
        assert mx.allclose(use()(probabilities()), wanted, atol=1e-5)
        assert len(simulator.launches) >= 2
        simulator.launches.clear()
        mx.eval(confidence(probabilities(size=50)))
        assert simulator.launches == ["mlx_commit_commit_confidence"]


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize(
    ("edit", "cause"),
    [(WRONG_ANSWER, "where it should be"), (COMPILE_ERROR, "no member named 'power'")],
    ids=["wrong answer", "compile error"],
)
def test_a_broken_kernel_warns_once_and_the_fallback_serves(use, edit, cause):
    wanted = expected(use)
    with metal_with(*edit), pytest.warns(RuntimeWarning, match=cause) as caught:
        assert mx.allclose(use()(probabilities()), wanted, atol=1e-6)
        mx.eval(confidence(probabilities()), confidence(probabilities(size=2)))
    assert len(caught) == 1
    assert "Metal kernel commit_confidence" in str(caught[0].message)


@pytest.mark.parametrize("edit", [WRONG_ANSWER, COMPILE_ERROR])
def test_a_broken_kernel_raises_whenever_it_is_forced(edit):
    with metal_with(*edit):
        with pytest.warns(RuntimeWarning):
            confidence(probabilities())
        for _ in range(2):
            with mlx_commit.use_backend("metal"), pytest.raises(RuntimeError, match="first-use"):
                confidence(probabilities())


def test_a_broken_kernel_spares_the_others():
    with metal_with(*WRONG_ANSWER):
        faults = selfcheck.check_backend(BACKENDS["metal"])
    assert set(faults) == set(KERNELS)
    assert {name for name in faults if faults[name]} == {"commit_confidence", "commit_step"}


def test_each_dtype_is_a_variant_of_its_own():
    with metal_with() as simulator:
        for p in (probabilities(3), probabilities(4).astype(mx.bfloat16)):
            known = set(simulator.sources)
            lazy = confidence(p)
            # The check has run, and on the very source that the call itself will use.
            assert simulator.launches and len(simulator.sources - known) == 1
            mx.eval(lazy)
            simulator.launches.clear()


def test_threads_that_meet_a_broken_kernel_together_share_one_check():
    start = threading.Barrier(4)

    def work(_):
        start.wait()
        return confidence(probabilities()).tolist()

    wanted = expected(USES["eager"]).tolist()
    with (
        metal_with(*WRONG_ANSWER) as simulator,
        pytest.warns(RuntimeWarning) as caught,
        ThreadPoolExecutor(4) as pool,
    ):
        assert list(pool.map(work, range(4))) == [wanted] * 4
    assert len(caught) == len(simulator.launches) == 1


def test_the_check_leaves_the_random_state_alone():
    def draws():
        mx.random.seed(7)
        stats = mlx_commit.token_stats(mx.zeros((8, 50)), top_k=40)
        return stats.sampled_ids.tolist(), mx.random.uniform().item()

    with metal_with(), mlx_commit.use_backend("metal"):
        assert draws() == draws()


FAULTS = {
    "stops ignored": ("commit_step", "found |= Long(stops.values[i]) == token", "found = false"),
    "stagnation ignored": ("commit_step", "jumps = stagnates ||", "jumps ="),
    "progress ignored": ("commit_step", "progress <= settings.min_progress", "true"),
    "pondering ignored": ("commit_step", "row.ponder >= settings.max_ponder_steps", "false"),
    "no shift": ("commit_step", "i + decision.length", "i"),
    "inactive rows commit": ("select_lengths", "length = row.active ?", "length = true ?"),
    "one chunk only": ("prefix_lengths", "length == start && start < limit", "start == 0"),
    "mask ignored": ("prefix_lengths", "i < limit && is_set(valid, i)", "i < limit"),
    "remaining ignored": ("bounded_lengths", "return remaining.given ?", "return false ?"),
    "positions ignored": ("stop_lengths", "positions.given ?", "false ?"),
    "terminal lost": ("commit_reasons", "stops ? kTerminalCommit", "false ? kTerminalCommit"),
    "one policy for all": ("commit_step", "row_settings.given ?", "false ?"),
    "one row's stop ids for all": (
        "accept_draft",
        "row * binding.run",
        "row * (binding.length > 2)",
    ),
    "repeats not counted": ("mark_tokens", "counter_add(tallies", "counter_or(tallies"),
    "second window lost": ("mark_tokens", "(token - first) / kMaskWord", "token % 8192 / 64"),
    "bad penalty passes": ("mark_tokens", "lists.is_valid ? bias", "true ? bias"),
    "grammar ignored": (
        "token_stats",
        "edits.allowed.given ? suppressed |",
        "false ? suppressed |",
    ),
    "wrong adjustment": ("token_stats", "Long(low) * kAdjustment", "0"),
    "leading axes": ("token_stats", "offset += Long(rest % size) * steps[axis]", ""),
    "one top_p for all": ("find_cutoff", "settings.top_p = mc::by_row", "mc::by_row"),
    "wide load": ("token_stats", "words.w, x", "words.z, x"),
    "misaligned load": ("token_stats", "first[token_at(0, 0, i)]", "first[0]"),
    "softcap": ("token_stats", "curve.q = odds * curve.p", "curve.q = curve.p"),
    "never draws": ("token_stats", "softmax.usable && settings.temperature > 0", "false"),
    "draws the wrong lane": (
        "token_stats",
        "start, holder, winner(",
        "start, 0, winner(",
    ),
    "highest tie": ("token_stats", "tile < first; tile", "tile < 0; tile"),
    "carry lost": ("find_cutoff", "counter_add(histogram.high_words + bin, whole + carry)", ""),
    "min_p ignored": ("find_cutoff", "min_p == 0 ?", "true ?"),
    "tiles not cut": ("token_stats", "summary = mc::Summary{-mc::infinity(), 0, 0};", ""),
    "one turn over the tiles": (
        "token_stats",
        "tile < tiles.count; tile += kLanes",
        "tile < tiles.count; tile += 4096",
    ),
    "one threadgroup to a row": (
        "token_stats",
        "at.x / mc::kLanes * 2",
        "at.index / mc::kLanes * 2",
    ),
    "one threadgroup of probabilities": (
        "token_probabilities",
        "at.x / mc::kLanes * mc::kTile",
        "at.index / mc::kLanes * mc::kTile",
    ),
    "one threadgroup of columns": ("sum_quantized_rows", "first = at.x *", "first = at.index *"),
    "one leading axis": ("token_stats", "axis > 0; --axis", "axis > 0; axis = 0"),
    "one row's options for all": ("token_stats", "int(uint(row) / uint(binding.run))", "0"),
    "late tiles never drawn": (
        "token_stats",
        "kAmongTiles, tile, tile_mass",
        "kAmongTiles, tile % kLanes, tile_mass",
    ),
    "one turn of a part": (
        "find_cutoff",
        "tile += group.size / kLanes * parts",
        "tile += parts > 1 ? 4096 : group.size / kLanes",
    ),
    "table strides ignored": ("sum_rows", "dim - 1) * table.step", "dim - 1)"),
    "factor misapplied": ("accept_ranked", "float(rank + 2)", "float(rank / 2 + 2)"),
    "one part of the search": ("find_cutoff", "part < kParts; ++part", "part < 1; ++part"),
    "strands misread": ("top_tokens", "list->strands[own] % kLanes", "group.lane"),
    "a shortlist cut off": (
        "find_cutoff",
        "tokens <= kLongestShortlist ? tokens : 0",
        "at_most(tokens, 256)",
    ),
    "late ties listed": ("top_tokens", "tie_ids[i] < id", "tie_ids[i] > id"),
    "tail clamped": (
        "token_logprobs",
        "(x - curve.origin) / curve.temperature",
        "gap_of(curve, x) * MC_LN2",
    ),
    "points misplaced": ("pick_tokens", "spacing - light_before", "spacing"),
    "lanes not summed": ("pick_tokens", "return lane > 0 ? earlier : 0.0f", "return 0.0f"),
    "share ignored": ("pick_tokens", "mc::by_row(share, 1.0f)", "1.0f"),
    "stale picks added": ("sum_rows", "at_most(counts[0], ids_length)", "at_most(4, ids_length)"),
    "nibbles swapped": ("sum_quantized_rows", "word >> i * bits", "word >> (i ^ 1) * bits"),
    "drafts always kept": (
        "settle_drafts",
        "mc::uniform(dice, mc::kAside, 0) *",
        "-1 + 0 *",
    ),
    "excess ignored": ("settle_drafts", "p - drafted_probability(drafter, token)", "p"),
    "late tiles of the excess lost": ("settle_blocks", "dice, tile, at.lane", "dice, 0, at.lane"),
    "unusable token kept": ("draft_lengths", "if (token < 0)", "if (false)"),
    "runner-up elsewhere": ("top_two_margin", "tile == best_tile", "true"),
    "cutoff ignored": ("token_probabilities", "row.cutoff > -infinity()", "false"),
    "strict ignored": ("accept_threshold", "settings.strict ?", "false ?"),
    "ties reversed": ("accept_ranked", "j < i ? key", "j > i ? key"),
    "draft runs on": ("accept_draft", "i <= last && ", ""),
}


def assert_noticed(name, *edit):
    kernel = KERNELS[name]
    with metal_with(*edit, linted=False):
        fault = selfcheck.find_fault(
            lambda *call: BACKENDS["metal"].launch(kernel, *call, mx.cpu, True),
            usual_variant(kernel),
        )
    assert "first-use check" in fault
    assert "Error:" not in fault.partition("first-use check")[2]


@pytest.mark.parametrize(("name", "old", "new"), FAULTS.values(), ids=FAULTS)
def test_the_check_notices(name, old, new):
    assert_noticed(name, old, new)


PATH_FAULTS = {
    "leading axes": ("offset += Long(rest % size) * steps[axis]", ""),
    "one turn over the tiles": ("tiles.count; tile += kLanes", "tiles.count; tile += 4096"),
    "strides ignored": ("Row<T>{logits.values, logits.step,", "Row<T>{logits.values, 1,"),
}
PATHS = [*itertools.product(ON_LOGITS, PATH_FAULTS)]
# It is handed the peak and the mass, and so has no loop over the tiles.
PATHS.remove(("logprobs_gradient", "one turn over the tiles"))


@pytest.mark.parametrize(("name", "fault"), PATHS)
def test_each_kernel_on_logits_notices_a_fault_in_its_own_copy_of_a_path(name, fault):
    assert_noticed(name, *PATH_FAULTS[fault], name)
