"""Applying, nesting, undoing and refusing a patch."""

import functools
import inspect
import pkgutil
import sys
import textwrap
import types

import mlx.core as mx
import pytest
from mlx_lm import sample_utils
from mlx_vlm.generate import ar, diffusion
from mlx_vlm.models.llada2_moe import language as llada2
from mlx_vlm.models.nemotron_labs_diffusion import language as nemotron

import mlx_commit
from mlx_commit.integrations.patching import HostChangedError, patch, swaps, unpatch
from mlx_commit.integrations.patching.parts import PARTS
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


@pytest.mark.filterwarnings("error")
def test_a_changed_loop_costs_only_the_optimisation_that_relies_on_it(release):
    name = "stream_diffusion_generate"
    edited = release(diffusion, name, "canvas_index = 0", "canvas_index = int()")
    model = tiny_models.diffusion_gemma()
    expected = tiny_models.generate_ids(model)
    with patch("diffusion_gemma") as applied:
        assert applied.skipped == {f"{diffusion.__name__}.{name}": "has changed"}
        assert getattr(diffusion, name) is edited
        assert f"{diffusion.__name__}._diffusion_token_entropy" in replaced()
        assert tiny_models.generate_ids(model) == expected


def test_a_changed_order_of_filters_costs_the_hooks_that_read_a_samplers_settings(release):
    release(sample_utils, "make_sampler", "in sampling_methods:", "in sampling_methods[::-1]:")
    skipped = {name.rpartition(".")[2] for name in patch("mlx_lm").skipped}
    assert skipped == {"make_sampler", "_step", "speculative_generate_step"}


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
