"""Each kind of cache after `keep`, in the hands of mlx-lm's own code."""

import copy
import random
import threading

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import cache as host
from mlx_lm.models import gated_delta

from mlx_commit.integrations.caches import Tentative
from mlx_commit.integrations.caches.marks import layers_of
from tests.decoding.toys import host_reads
from tests.integrations.architectures import WINDOW, build
from tests.integrations.caches.rollbacks import Counted, Rows, assert_close, merged, prefilled, text

LAYERS = {
    "plain": host.KVCache,
    "quantised": lambda: host.QuantizedKVCache(32, 8),
    "concatenating": host.ConcatenateKVCache,
    "sliding": lambda: host.RotatingKVCache(WINDOW),
    "keep": lambda: host.RotatingKVCache(WINDOW, keep=3),
}
MIXTURES = {"chunked": "llama4", "delta": "qwen3_5", "list": "baichuan_m1", "own": "deepseek_v41"}
BATCHED = ["plain", "sliding", "delta", "list"]


def model_with(kind):
    if kind in LAYERS:
        return Counted(build("llama", num_hidden_layers=1, head_dim=32), LAYERS[kind])
    return Counted(build(MIXTURES[kind]))


def play(rows, source, rounds):
    for _ in range(rounds):
        widths = source.choice([[1], [2], [4], [WINDOW + 2], [1, 1, 1], [3, 1], [1, 3]])
        counts = [source.randint(0, sum(widths)) for _ in rows.places]
        rows.guess(widths, counts[:1] * len(counts) if source.random() < 0.3 else counts)
        for _ in range(source.choice([0, 0, 1, 2])):
            rows.step()


@pytest.mark.parametrize("kind", [*LAYERS, *MIXTURES])
def test_one_row_from_an_empty_cache_until_long_after_a_window_fills(kind):
    model = model_with(kind)
    rows = Rows(model, [0], 48, batched=False)
    for seed in range(3):
        rows.restart()
        source = random.Random(seed)
        while rows.places[0] < 36:
            play(rows, source, 1)


@pytest.mark.parametrize("kind", BATCHED)
def test_rows_come_and_go_between_uneven_rounds(kind):
    model, source = model_with(kind), random.Random(0)
    rows = Rows(model, [2, 1, 11], 80)
    for _ in range(3):
        rows.restart()
        play(rows, source, 2)
        singles = [[layer.extract(row) for layer in rows.cache] for row in range(3)]
        for layer, other in zip(rows.cache, merged(singles[2:]), strict=True):
            layer.filter([0, 1])
            layer.extend(other)
        play(rows, source, 2)
        rows.cache = merged([[layer.extract(row) for layer in rows.cache] for row in range(3)])
        play(rows, source, 1)
        rows.step()


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5", "longcat_flash_ngram"])
def test_a_new_batch_may_keep_nothing_of_a_row(name):
    rows = Rows(build(name), [0, 0, 0], 8)
    rows.guess([4], [0, 1, 4])
    rows.step()


def test_a_short_row_sees_its_first_token_after_the_window_has_wrapped():
    rows = Rows(model_with("sliding"), [2, WINDOW + 1], 16)
    rows.step()
    rows.guess([3], [3, 3])


def test_padding_does_not_pile_up():
    rows = Rows(Counted(build("gemma3_text")), [2, 2], 30)
    for counts in [[1, 5], [5, 1]] * 4:
        rows.guess([5], counts)
    window, plain = rows.cache
    assert (window.keys.shape[2], plain.size()) == (WINDOW, 26)
    assert window.left_padding.tolist() == plain.left_padding.tolist() == [0, 0]


@pytest.mark.parametrize("kind", ["plain", "quantised", "sliding", "keep", "chunked", "delta"])
def test_a_cache_can_be_saved_and_reused_after_keep(kind, tmp_path):
    model, path = model_with(kind), str(tmp_path / "cache.safetensors")
    rows = Rows(model, [WINDOW - 1], 16, batched=False)
    rows.guess([6], [3])
    host.save_prompt_cache(path, rows.cache)
    store, held = host.LRUPromptCache(), rows.texts[0][: rows.places[0]]
    store.insert_cache("model", held, host.load_prompt_cache(path))
    rows.cache, rest = store.fetch_nearest_cache("model", rows.texts[0])
    assert rest == rows.texts[0][len(held) :]
    rows.step()


@pytest.mark.parametrize("kind", ["plain", "sliding"])
def test_a_row_of_a_batch_can_be_trimmed_after_keep(kind):
    rows = Rows(model_with(kind), [3, 1], 12)
    rows.guess([WINDOW], [2, 5])
    rows.cache, rows.places = [layer.extract(0) for layer in rows.cache], [3]
    rows.texts.pop()
    assert host.trim_prompt_cache(rows.cache, 2) == 2
    rows.step()


def test_a_cache_can_be_quantised_after_keep():
    model, token_ids = model_with("plain"), text(8)
    plain, drafted = prefilled(model, token_ids[:5]), prefilled(model, token_ids[:3])
    tentative = Tentative(model, drafted)
    tentative(mx.array([token_ids[3:]]))
    tentative.keep([2])
    caches = [[layer.to_quantized(32, 8) for layer in cache] for cache in (plain, drafted)]
    assert_close(*(model(mx.array([[7]]), cache=cache) for cache in caches))


@pytest.mark.parametrize(
    ("kind", "counts", "waits"),
    [
        *((kind, [2], False) for kind in [*LAYERS, "chunked"]),
        *((kind, [4, 4], False) for kind in BATCHED),
        *((kind, [1, 3], True) for kind in BATCHED),
        ("plain", [2, 2], False),
        ("sliding", [2, 2], False),
        ("delta", [2], True),
        ("own", [2], True),
    ],
)
def test_keep_waits_only_for_work_that_it_gives_the_device(kind, counts, waits):
    model = model_with(kind)
    caches = [prefilled(model, text(12)) for _ in counts]
    tentative = Tentative(model, merged(caches) if len(counts) > 1 else caches[0])
    with host_reads() as reads:
        tentative(mx.array([text(4)] * len(counts)))
        assert not reads
        tentative.keep(counts)
    assert reads[-1:] == (["eval"] if waits else [])


def test_a_second_reading_covers_only_the_kept_part_of_one_pass():
    model = Counted(build("mamba2"))
    rows = Rows(model, [20], 32, batched=False)
    for widths, count, again in [([5], 3, [3]), ([1, 1, 1], 2, []), ([2, 4], 5, [3])]:
        model.widths.clear()
        rows.guess(widths, [count])
        assert model.widths == widths + again


def test_bad_counts_leave_the_passes_open_and_keep_ends_them():
    model = model_with("plain")
    tentative = Tentative(model, cache := model.make_cache())
    tentative(mx.array([[1, 2]]))
    for counts in ([3], [-1], [1, 1], []):
        with pytest.raises(ValueError, match="keeps from 0 to 2 tokens"):
            tentative.keep(counts)
    tentative.keep([1])
    with pytest.raises(RuntimeError, match="make a new Tentative"):
        tentative.keep([0])
    assert cache[0].offset == 1


def test_rows_that_share_an_offset_cannot_keep_different_counts():
    model = model_with("plain")
    tentative = Tentative(model, model.make_cache())
    tentative(mx.array([[1, 2], [3, 4]]))
    with pytest.raises(ValueError, match="only in batched caches"):
        tentative.keep([1, 2])


def watched():
    return nn.Conv1d.__call__, gated_delta.gated_delta_ops, gated_delta.gated_delta_kernel


def test_recording_ignores_another_thread_in_the_same_model():
    inner, originals, finished = build("qwen3_5"), watched(), []

    def elsewhere():
        with mx.stream(mx.new_stream(mx.cpu)):
            other = Rows(inner, [2], 8, batched=False)
            other.guess([3], [1])
            other.step()
            finished.append(True)

    class Interrupted(Counted):
        def __call__(self, inputs, cache):
            if inputs.shape[1] == 5:
                thread = threading.Thread(target=elsewhere)
                thread.start()
                thread.join()
            return super().__call__(inputs, cache)

    model = Interrupted(inner)
    rows = Rows(model, [2], 8, batched=False)
    rows.guess([5], [2])
    assert (model.widths[-1], finished, watched()) == (5, [True], originals)
    rows.step()


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3_text"])
def test_a_pass_that_fails_leaves_nothing_in_place(name):
    cache, originals = host.make_prompt_cache(build(name)), watched()
    before = copy.deepcopy([vars(layer) for layer in layers_of(cache)])
    with pytest.raises(ZeroDivisionError):
        Tentative(lambda inputs, cache: 1 / 0, cache)(mx.array([[1, 2]]))
    assert ([vars(layer) for layer in layers_of(cache)], watched()) == (before, originals)
