"""Applying, nesting, undoing and refusing a patch."""

import functools
import importlib
import inspect
import pkgutil
import sys
import textwrap
import types

import mlx.core as mx
import pytest
from mlx_lm import sample_utils
from mlx_lm import server as lm_server
from mlx_lm.generate import GenerationBatch
from mlx_vlm import sample_utils as vlm_utils
from mlx_vlm.generate import ar, diffusion
from mlx_vlm.models.llada2_moe import language as llada2
from mlx_vlm.models.nemotron_labs_diffusion import language as nemotron
from mlx_vlm.server import distributed
from mlx_vlm.server import generation as vlm_server
from mlx_vlm.speculative import dflash
from mlx_vlm.speculative import utils as rounds

import mlx_commit
from mlx_commit.integrations.patching import (
    HostChangedError,
    patch,
    ranks,
    samplers,
    swaps,
    trials,
    unpatch,
)
from mlx_commit.integrations.patching.host_draw import HostSampling
from mlx_commit.integrations.patching.lm import toy
from mlx_commit.integrations.patching.lm.processors import is_known
from mlx_commit.integrations.patching.parts import PARTS
from tests.conformance import backends
from tests.integrations import tiny_models

ALL_HOOKS = [hook for part in PARTS.values() for hook in part.hooks]
ORIGINALS = {hook.name: pkgutil.resolve_name(hook.path) for hook in ALL_HOOKS}


def replaced():
    return {
        hook.name
        for hook in ALL_HOOKS
        if pkgutil.resolve_name(hook.path) is not ORIGINALS[hook.name]
    }


@pytest.fixture(autouse=True)
def leave_the_host_as_found():
    yield
    unpatch()


def test_it_returns_what_it_patched_and_undoes_it():
    applied = mlx_commit.patch()
    assert applied.models == ("diffusion_gemma", "llada2_moe", "nemotron_labs_diffusion")
    assert set(applied.functions) == replaced()
    assert "mlx_vlm.generate.diffusion._diffusion_token_entropy" in repr(applied)
    applied.undo()
    assert not applied.active
    assert not replaced()


def test_one_model_can_be_patched_alone():
    with patch("llada2_moe", "llada2_moe") as applied:
        name = f"{llada2.__name__}.LanguageModel._sample_with_temperature_topk_topp"
        assert applied.functions == (name,)
        assert replaced() == {name}


def test_a_block_that_raises_still_undoes_it():
    with pytest.raises(KeyboardInterrupt), patch():
        raise KeyboardInterrupt
    assert not replaced()


def test_an_inner_patch_leaves_the_outer_one_in_place():
    with patch("llada2_moe") as outer:
        with patch() as inner:
            assert replaced() == set(inner.functions)
        assert replaced() == set(outer.functions)
    assert not replaced()


def test_patches_may_be_undone_in_any_order_and_more_than_once():
    first, second = patch(), patch()
    first.undo()
    first.undo()
    assert replaced() == set(second.functions)
    second.undo()
    assert not replaced()


def test_unpatch_undoes_patches_whose_handle_was_lost():
    patch()
    kept = patch()
    unpatch()
    assert not replaced()
    with pytest.raises(RuntimeError, match="has been undone"), kept:
        pass


@pytest.mark.parametrize("model", ["llada", ["llada2_moe"], None])
def test_an_unknown_model_type_is_refused_with_the_choices(model):
    with pytest.raises(ValueError, match=r"Unknown model type .* llada2_moe"):
        patch(model)


def test_the_tested_releases_take_every_hook():
    applied = patch("mlx_lm", "mlx_vlm")
    assert applied.models == tuple(PARTS)
    assert applied.skipped == {}
    assert replaced() == set(ORIGINALS)


@pytest.mark.parametrize(
    ("models", "mode", "message"),
    [((), "dense", '"exact" or "sparse"'), (("mlx_lm",), "sparse", "diffusion_gemma")],
)
def test_a_mode_that_could_not_apply_is_refused(models, mode, message):
    with pytest.raises(ValueError, match=message):
        patch(*models, self_conditioning=mode)


def test_names_that_the_host_imported_follow_the_patch(monkeypatch):
    original, late = ar.top_p_sampling, types.ModuleType("mlx_vlm.late")
    monkeypatch.setitem(sys.modules, late.__name__, late)
    with patch("mlx_vlm.sampling"):
        exec("from mlx_vlm.sample_utils import top_p_sampling", vars(late))
        assert ar.top_p_sampling is late.top_p_sampling is not original
    assert ar.top_p_sampling is late.top_p_sampling is original


@pytest.mark.only_on("gpu", "native")
def test_a_function_kept_past_its_patch_is_the_hosts_again(backend):
    with patch("mlx_lm"):
        kept = sample_utils.apply_top_k
    backend.launches.clear()
    assert kept(mx.array([0.0, 1.0]), 1).tolist() == [-mx.inf, 1.0]
    assert not backend.launches


def test_patching_leaves_the_random_state_alone():
    mx.random.seed(2**40 + 3)
    expected = mx.random.uniform(shape=(2,)).tolist()
    mx.random.seed(2**40 + 3)
    patch("mlx_lm", "mlx_vlm")
    assert mx.random.uniform(shape=(2,)).tolist() == expected


@pytest.fixture
def release(monkeypatch, tmp_path):
    """Edit one of a host's functions, as a later release might."""

    def edit(owner, name, old, new):
        function = inspect.unwrap(getattr(owner, name))
        source = textwrap.dedent(inspect.getsource(function))
        assert old in source
        path = tmp_path / f"{name}.py"
        path.write_text(source.replace(old, new))
        defined = {}
        exec(compile(path.read_text(), path, "exec"), function.__globals__, defined)
        monkeypatch.setattr(owner, name, defined[name])
        return defined[name]

    return edit


@pytest.fixture
def gpu():
    with backends.running([*backends.labels_by_kind()["gpu"], "metal-sim"][0]) as running:
        yield running


def test_the_trials_launch_no_kernel_on_a_gpu(gpu):
    assert not patch("mlx_lm", "mlx_vlm", self_conditioning="sparse").skipped
    assert not gpu.launches


def skipping(part):
    """The short names of the hooks that a patch skips, and its one warning."""
    with pytest.warns(RuntimeWarning) as caught:
        applied = patch(part)
    (warning,) = caught
    assert all(name in str(warning.message) for name in applied.skipped)
    return {name.rpartition(".")[2] for name in applied.skipped}, str(warning.message)


LLADA2, SAMPLE = llada2.LanguageModel, "_sample_with_temperature_topk_topp"


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("llada2_moe", (LLADA2, SAMPLE, "logits / temperature", "logits / temperature**0.5")),
        ("llada2_moe", (LLADA2, SAMPLE, "rng=None,", "rng=None, min_p=None,")),
        ("llada2_moe", (LLADA2, "_top_k_logits", "logits < values", "logits <= values")),
        ("llada2_moe", (LLADA2, "_top_p_logits", "cumulative_probs > p", "no_such_name")),
        ("diffusion_gemma", (diffusion, "_diffusion_token_entropy", "-mx.sum", "-mx.mean")),
        ("diffusion_gemma", (diffusion, "_diffusion_confidence_transfer_mask", ">=", ">")),
        ("diffusion_gemma", (diffusion, "_diffusion_entropy_transfer_mask", "<=", "<")),
        ("diffusion_gemma", (diffusion, "clamp_temperature", "return temperature", "return 0.05")),
        ("mlx_lm", (sample_utils, "apply_top_p", "inclusive=False", "inclusive=True")),
        ("mlx_lm", (sample_utils, "categorical_sampling", "(1.0 / temp)", "temp")),
    ],
)
@pytest.mark.usefixtures("gpu")  # Which leaves a plain draw to the host, though not in a trial.
def test_a_named_part_that_behaves_differently_is_refused(release, part, change):
    release(*change)
    edited = replaced()
    with pytest.raises(HostChangedError, match="has changed") as refusal:
        patch("nemotron_labs_diffusion", part)
    assert "pip install" in str(refusal.value)
    assert "patch('nemotron_labs_diffusion')" in str(refusal.value)
    assert replaced() == edited


def test_a_bare_patch_leaves_changed_models_alone_with_one_warning(release, monkeypatch):
    theirs = release(diffusion, "_diffusion_token_entropy", "-mx.sum", "-mx.mean")
    monkeypatch.delattr(nemotron.LanguageModel, "_sample_tokens")
    with pytest.warns(RuntimeWarning, match="Left diffusion_gemma, nemotron_labs_") as caught:
        applied = patch()
    assert len(caught) == 1
    assert "_sample_tokens is missing" in str(caught[0].message)
    assert applied.models == ("llada2_moe",)
    assert diffusion._diffusion_token_entropy is theirs
    assert (
        diffusion._diffusion_sample_canvas
        is ORIGINALS[f"{diffusion.__name__}._diffusion_sample_canvas"]
    )


def test_a_function_rewritten_to_the_same_effect_is_accepted(release):
    name = "_diffusion_token_entropy"
    edited = release(diffusion, name, "mx.exp(log_probs)", "mx.softmax(logits, axis=-1)")
    with patch("diffusion_gemma") as applied:
        assert not applied.skipped
        assert getattr(diffusion, name) is not edited
    assert getattr(diffusion, name) is edited


def test_a_changed_loop_costs_only_the_optimisation_that_relies_on_it(release):
    name = "stream_diffusion_generate"
    edited = release(diffusion, name, "canvas_index = 0", "canvas_index = int()")
    model = tiny_models.diffusion_gemma()
    expected = tiny_models.generate_ids(model)
    with pytest.warns(RuntimeWarning, match="You lose one reading of the logits"):
        applied = patch("diffusion_gemma")
    with applied:
        assert applied.skipped == {f"{diffusion.__name__}.{name}": "has changed"}
        assert getattr(diffusion, name) is edited
        assert f"{diffusion.__name__}._diffusion_token_entropy" in replaced()
        assert tiny_models.generate_ids(model) == expected


def test_a_changed_order_of_filters_costs_the_hooks_that_read_a_samplers_settings(release):
    release(sample_utils, "make_sampler", "in sampling_methods:", "in sampling_methods[::-1]:")
    skipped, warning = skipping("mlx_lm")
    assert skipped == {"make_sampler", "_step", "speculative_generate_step"}
    assert "You lose one draw for a batch of different requests." in warning


@pytest.mark.filterwarnings("error")
def test_harmless_edits_to_loops_and_samplers_cost_nothing(release, monkeypatch):
    monkeypatch.setenv("MLX_RANK", "0")
    load = "self.model_provider.load_default()"
    release(lm_server.ResponseGenerator, "_generate", load, f"{load}; logging.info('Loaded')")
    release(GenerationBatch, "_step", "token_context = []", "token_context = list()")
    release(distributed.DistributedWorker, "info", "settings", "options")
    release(ar.GenerationBatch, "_step", "sort_idx", "order")
    release(dflash, "_sample_dflash_target_walk", "draft_rows", "rows")
    for utils in sample_utils, vlm_utils:
        release(utils, "make_sampler", "sampling_methods", "steps")
    early = sample_utils.make_sampler(0.5, top_k=3)
    patch("mlx_lm", "mlx_vlm.sampling")
    for utils in sample_utils, vlm_utils:
        assert samplers.settings_of(utils.make_sampler(0.5, top_k=3)) == HostSampling(0.5, top_k=3)
    assert samplers.settings_of(early) is None  # Its closures are not those that we can read.


WALK = "_sample_dflash_target_walk"
STEPS = "make_speculative_batch"


@pytest.mark.parametrize(
    ("part", "change", "lost"),
    [
        (
            "mlx_lm",
            (GenerationBatch, "_step", "processor(context, sample_logits)", "-sample_logits"),
            {"_step"},
        ),
        (
            "mlx_lm",
            (GenerationBatch, "__init__", "self.uids = uids", "self.uids = self.order = uids"),
            {"_step"},
        ),
        (
            "mlx_vlm.sampling",
            (
                ar.GenerationBatch,
                "_step",
                "axis=-1)\n        self._next_top_idx",
                "axis=-1) + 1\n        self._next_top_idx",
            ),
            {"_step"},
        ),
        (
            "mlx_vlm.sampling",
            (ar.PromptProcessingBatch, "generate", "[..., ::-1]", ""),
            {"generate"},
        ),
        (
            "mlx_vlm.sampling",
            (dflash, WALK, "target_logprobs(logits)", "target_logprobs(2 * logits)"),
            {WALK},
        ),
        (
            "mlx_vlm.sampling",
            (rounds, STEPS, "sampler=sampler", "sampler=type(sampler)(**vars(sampler))"),
            {STEPS, WALK},
        ),
    ],
)
def test_a_toy_model_finds_a_loop_that_our_hook_would_break(release, part, change, lost):
    release(*change)
    assert skipping(part)[0] == lost


def test_the_toy_models_text_depends_on_its_own_cache_alone():
    def expected(prompt):
        ids = list(prompt)
        for _ in range(12):
            ids.append((ids[-1] + (1 if (sum(ids) + len(ids)) % 5 else 3)) % trials.VOCAB)
        return ids[len(prompt) :]

    texts = [expected(prompt) for prompt in toy.PROMPTS]
    assert toy.run_batch([12] * 3) == texts
    generate = importlib.import_module("mlx_lm.generate").speculative_generate_step
    steps = generate(mx.array(toy.PROMPTS[0]), toy.ToyModel(), toy.ToyModel(3), max_tokens=12)
    tokens, _, drafted = zip(*steps, strict=True)
    assert list(tokens) == texts[0]
    assert 0 < sum(drafted) < 8


def test_a_sampler_with_an_argument_that_we_do_not_know_stays_the_hosts(release):
    release(sample_utils, "make_sampler", "top_k: int = 0,", "top_k: int = 0, top_a=0.0,")
    assert "make_sampler" in skipping("mlx_lm")[0]
    assert samplers.settings_of(sample_utils.make_sampler(1.0, top_a=0.5)) is None


def test_the_arguments_of_someone_elses_make_sampler_are_not_trusted(monkeypatch):
    make = sample_utils.make_sampler
    theirs = functools.wraps(make)(lambda *args, **kwargs: make(*args, **{"min_p": 0.01} | kwargs))
    monkeypatch.setattr(sample_utils, "make_sampler", theirs)
    assert "make_sampler" in skipping("mlx_lm")[0]
    assert samplers.settings_of(sample_utils.make_sampler(1.0)) == HostSampling(1.0, min_p=0.01)


def test_a_sampler_with_a_field_that_we_do_not_know_stays_the_hosts(release):
    kind = vlm_server._PositionedTargetSampler
    for method in "__init__", "_apply_filters", "sample_target":
        release(kind, method, "_top_p_after_temperature", "_scales_first")
    assert skipping("mlx_vlm.sampling")[0] == {"sample_target"}
    sampler = kind(temperature=1.0, top_p=1.0, seed=0, top_n_sigma=0.1)
    places = {"row_ids": [0] * 30, "positions": range(30)}
    assert sampler.sample_target(trials.repeated()[:30], **places).tolist() == [1] * 30


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("mlx_lm", (lm_server.ResponseGenerator, "_generate", "load_default()", "load_first()")),
        ("mlx_lm", (lm_server.ResponseGenerator, "_generate", "mx.random.state[0]", "seed")),
        ("llada2_moe", (distributed.DistributedWorker, "info", '"fingerprint"', '"digest"')),
    ],
)
def test_a_distributed_run_is_not_patched_without_the_ranks_check(
    release, monkeypatch, part, change
):
    release(*change)
    edited = replaced()
    monkeypatch.setenv("MLX_RANK", "1")
    with pytest.raises(HostChangedError, match="ranks could not be compared"):
        patch(part)
    with pytest.warns(RuntimeWarning, match=f"Left {part} unpatched"):
        assert patch(part, strict=False).functions == ()
    assert replaced() == edited


def test_a_single_process_is_patched_without_the_ranks_check(release):
    release(lm_server.ResponseGenerator, "_generate", "load_default()", "load_first()")
    assert not ranks.is_distributed()
    assert skipping("mlx_lm")[0] == {"load_default"}


def test_only_mlx_lms_own_processors_are_known(release):
    options = {f"{x}_penalty": 1.5 for x in ("repetition", "presence", "frequency")}
    own = sample_utils.make_logits_processors({1: 2.0}, **options)
    assert [is_known(x) for x in own] == [True] * 4
    assert is_known(sample_utils.make_presence_penalty(0.5, 3))
    others = [functools.wraps(own[0])(lambda *x: own[0](*x)), functools.partial(own[1]), None]
    others += [sample_utils.make_sampler(1.0), *vlm_utils.make_logits_processors({1: 2.0}, 1.5)]
    assert not any(map(is_known, others))
    release(sample_utils, "make_presence_penalty", "int = 20", "int = 20, decay=1.0")
    assert not any(map(is_known, own))


def test_an_error_of_ours_is_not_blamed_on_the_host(monkeypatch):
    monkeypatch.setenv("MLX_COMMIT_BACKEND", "metl")
    with pytest.raises(ValueError, match="Unknown backend"):
        patch("mlx_lm")


def test_each_patch_counts_the_calls_of_its_own_time_and_no_trial():
    with patch("mlx_lm") as outer:
        sample_utils.apply_top_k(mx.zeros(300), 1)
        with patch("mlx_lm") as inner:
            sample_utils.apply_top_k(mx.zeros(300), 257)
    assert (outer.served, inner.served) == ({"mlx_lm.sample_utils.apply_top_k": 1}, {})
    assert outer.declined == inner.declined == {"more than 256 top tokens": 1}


def test_someone_elses_change_is_refused(monkeypatch):
    original = diffusion._diffusion_token_entropy
    theirs = functools.wraps(original)(lambda logits: original(logits) / 2)
    monkeypatch.setattr(diffusion, "_diffusion_token_entropy", theirs)
    with pytest.raises(HostChangedError, match="_diffusion_token_entropy has changed its results"):
        patch("diffusion_gemma")
    assert diffusion._diffusion_token_entropy is theirs


def test_an_interrupted_patch_leaves_nothing_behind(monkeypatch):
    rebind = swaps._Swap.rebind

    def rebind_then_interrupt(swap, old, new):
        rebind(swap, old, new)
        if new is swap.hooked and swap.hook.path.endswith("entropy"):
            raise KeyboardInterrupt

    monkeypatch.setattr(swaps._Swap, "rebind", rebind_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        patch()
    assert not replaced()


def test_without_mlx_vlm_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    with pytest.raises(ImportError, match=r"mlx-commit\[models\]"):
        patch()
