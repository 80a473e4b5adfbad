"""Applying, nesting, undoing and refusing a patch."""

import functools
import inspect
import pkgutil
import sys

import pytest
from mlx_vlm.generate import diffusion
from mlx_vlm.models.llada2_moe import language as llada2
from mlx_vlm.models.nemotron_labs_diffusion import language as nemotron

import mlx_commit
from mlx_commit.integrations.vlm_patch import HostChangedError, patch, patcher, unpatch
from mlx_commit.integrations.vlm_patch.hooks import HOOKS

ALL_HOOKS = [hook for hooks in HOOKS.values() for hook in hooks]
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


@pytest.mark.parametrize(
    "hook", [hook for hook in ALL_HOOKS if hook.replacement], ids=lambda h: h.name
)
def test_replacements_take_the_hosts_arguments(hook):
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    with patch():
        assert parameters(pkgutil.resolve_name(hook.path)) == parameters(ORIGINALS[hook.name])


def load_edited(function, edit, folder):
    """`function` as a later release might have it."""
    source = edit(inspect.getsource(function))
    assert source != inspect.getsource(function)
    path = folder / "release.py"
    path.write_text(source)
    namespace = dict(function.__globals__)
    exec(compile(source, path, "exec"), namespace)
    return namespace[function.__name__]


def test_a_changed_body_is_refused_and_nothing_is_patched(monkeypatch, tmp_path):
    name = "_chunked_greedy_score_weight"
    edited = load_edited(getattr(nemotron, name), lambda s: s.replace(" > ", " >= "), tmp_path)
    monkeypatch.setattr(nemotron, name, edited)
    with pytest.raises(HostChangedError) as refusal:
        patch()
    assert f"{name} has changed" in str(refusal.value)
    assert 'pip install "mlx-vlm==0.8.6"' in str(refusal.value)
    assert "patch('diffusion_gemma', 'llada2_moe')" in str(refusal.value)
    assert replaced() == {f"{nemotron.__name__}.{name}"}
    assert patch("diffusion_gemma", "llada2_moe").active


def test_a_reformatted_function_is_accepted(monkeypatch, tmp_path):
    name = "_diffusion_token_entropy"
    edited = load_edited(getattr(diffusion, name), lambda s: s.replace("\n", " # !\n\n"), tmp_path)
    monkeypatch.setattr(diffusion, name, edited)
    with patch():
        assert getattr(diffusion, name) is not edited
    assert getattr(diffusion, name) is edited


def test_a_missing_helper_is_refused(monkeypatch):
    monkeypatch.delattr(llada2.LanguageModel, "_top_p_logits")
    with pytest.raises(HostChangedError, match="_top_p_logits is missing"):
        patch()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: functools.wraps(function)(lambda logits: function(logits) / 2),
        functools.partial,
        lambda _: eval("lambda logits: logits"),
    ],
    ids=["wraps", "partial", "no source"],
)
def test_someone_elses_patch_is_refused(monkeypatch, wrap):
    theirs = wrap(diffusion._diffusion_token_entropy)
    monkeypatch.setattr(diffusion, "_diffusion_token_entropy", theirs)
    with pytest.raises(HostChangedError, match="_diffusion_token_entropy has"):
        patch()
    assert diffusion._diffusion_token_entropy is theirs


def test_an_interrupted_patch_leaves_nothing_behind(monkeypatch):
    install = patcher._install

    def install_then_interrupt(model):
        install(model)
        raise KeyboardInterrupt

    monkeypatch.setattr(patcher, "_install", install_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        patch()
    assert not replaced()


def test_without_mlx_vlm_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    with pytest.raises(ImportError, match=r"mlx-commit\[models\]"):
        patch()
