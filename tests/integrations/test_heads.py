"""`model_logprobs` gives the log-probabilities and the gradients of a model's own logits."""

import copy
import gc
import weakref

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.trainer import grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_commit import token_logprobs
from mlx_commit.benchmark.timing import peak_bytes
from mlx_commit.integrations.heads import model_logprobs
from mlx_commit.ops import chunks
from tests.conformance.arrays import assert_same, primitives
from tests.integrations import architectures

pytestmark = [
    pytest.mark.usefixtures("native"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]

VOCAB, DIM = architectures.VOCAB_SIZE, 32
TEXTS = mx.random.randint(0, VOCAB - 1, (2, 8), key=mx.random.key(0))
INPUTS, LABELS = TEXTS[:, :-1], mx.where(mx.arange(7) == 2, -100, TEXTS[:, 1:])
mx.eval(INPUTS, LABELS)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_POSITIONS", 4)


def whole(model, inputs, labels, **options):
    return token_logprobs(model(inputs), labels, **options)


def loss_and_gradients(model, op):
    def loss():
        return -op(model, INPUTS, LABELS, ignore_index=-100).mean()

    return [x for _, x in tree_flatten(nn.value_and_grad(model, loss)())]


def assert_trains_alike(model, prepare=lambda step: step, recomputes=True):
    results = []
    for op in (model_logprobs, whole):
        mx.random.seed(1)
        found = prepare(lambda op=op: loss_and_gradients(model, op))()
        if op is model_logprobs:
            assert ("CustomTransforms" in primitives(found[0])) == recomputes
        results.append([*found, mx.random.uniform()])
    assert_same(*results, atol=2e-5, rtol=1e-4)


def adapted(model, keys, dropout=0.0, dora=False):
    model.freeze()
    settings = {"rank": 4, "scale": 2.0, "dropout": dropout, "keys": ["self_attn.q_proj", *keys]}
    linear_to_lora_layers(model, 1, settings, use_dora=dora)
    # Half of each adapter starts at 0, which would leave the other half without a gradient.
    stirred = tree_map(lambda x: x + mx.random.normal(x.shape) / 16, model.trainable_parameters())
    return model.update(stirred).train()


@pytest.mark.parametrize("name", architectures.NAMES)
def test_every_architecture_has_its_head_found(name):
    # Ties alternate, so that the many architectures with the same ending cover both.
    tied = architectures.NAMES.index(name) % 2 == 1 and name != "baichuan_m1"
    scales = {"logits_scaling": 3.0, "final_logit_softcapping": 2.0, "output_multiplier": 0.5}
    model = architectures.build(name, tie_word_embeddings=tied, **scales)
    found = model_logprobs(model, INPUTS, LABELS, ignore_index=-100)
    assert_same(found, whole(model, INPUTS, LABELS, ignore_index=-100), 2e-5)


# A divisor, a compiled softcap, a head within the body, a bare matrix, and a ban set in place.
@pytest.mark.parametrize("name", ["granite", "gemma4_text", "gemma3n", "seed_oss", "phi3small"])
def test_gradients_pass_through_whatever_follows_the_head(name):
    model = architectures.build(name, tie_word_embeddings=True, logits_scaling=3.0)
    assert_trains_alike(model.train())


@pytest.mark.parametrize(
    ("head", "bits", "dora"),
    [
        (None, 4, False),
        ("lm_head", None, False),
        ("lm_head", 8, True),
        ("model.embed_tokens", 4, False),
        ("model.embed_tokens", None, True),
    ],
)
def test_quantised_and_adapted_heads(head, bits, dora):
    model = architectures.build("llama", tie_word_embeddings=head != "lm_head")
    model_logprobs(model, INPUTS, LABELS)  # What is found now must not outlive the change.
    if bits:
        nn.quantize(model, 32, bits)
    adapted(model, [head] if head else [], dora=dora)
    assert head is None or any(
        x.startswith(head) for x, _ in tree_flatten(model.trainable_parameters())
    )
    assert_trains_alike(model)


@pytest.mark.parametrize("name", ["llama", "gemma3n"])
def test_dropout_in_the_body_draws_as_it_would_have(name):
    assert_trains_alike(adapted(architectures.build(name), [], dropout=0.3))


class Toy(nn.Module):
    def __init__(self, finish=lambda logits, inputs: logits, vocab=VOCAB):
        super().__init__()
        mx.random.seed(0)
        self.body, self.head = nn.Embedding(vocab, DIM), nn.Linear(DIM, vocab)
        self.finish = finish

    def __call__(self, inputs):
        hidden = self.body(inputs)
        hidden *= 2  # In place.
        return self.finish(self.head(hidden), inputs)


def test_first_use_under_compile_with_checkpoints():
    class Layer(nn.Linear):
        pass

    model = Toy()  # On a CPU, each kernel of a real model takes a second to compile.
    model.body = nn.Sequential(model.body, Layer(DIM, DIM))
    grad_checkpoint(model.body.layers[1])
    state = [model.state, mx.random.state]
    assert_trains_alike(model, lambda step: mx.compile(step, state, state))


def test_the_search_leaves_no_shape_in_a_compiled_function():
    """First traced under a gradient, ``nn.gelu_approx`` keeps the shape that it saw."""
    in_body, in_head = (mx.compile(lambda x: nn.gelu_approx(x), shapeless=True) for _ in range(2))
    model, ids = Toy(lambda logits, _: in_head(logits)).freeze(), INPUTS[:1, :3]
    model.body = nn.Sequential(model.body, in_body)
    found, _ = mx.value_and_grad(lambda x: x * model_logprobs(model, ids, ids).sum())(mx.array(1.0))
    assert_same(found, whole(model, ids, ids).sum(), 1e-5)


NO_HEADS = {
    "reads the inputs": lambda x, inputs: x + (inputs[..., None] == mx.arange(VOCAB)),
    "mixes positions": lambda x, _: mx.cumsum(x, axis=1),
    "mixes rows": lambda x, _: x - x.mean(axis=0),
    "knows the position": lambda x, _: x * (1 + mx.arange(x.shape[1])[:, None] / 8),
    "draws": lambda x, _: x + mx.random.normal(x.shape),
    "needs its length": lambda x, _: x.reshape(2, 7, -1),
}


@pytest.mark.parametrize("kind", NO_HEADS)
def test_without_a_head_it_uses_the_logits_and_says_so_once(kind):
    model = Toy(NO_HEADS[kind])
    with pytest.warns(RuntimeWarning, match="Found no head in .*Toy") as caught:
        assert_trains_alike(model, recomputes=False)
        assert_trains_alike(model.eval(), recomputes=False)
    assert len(caught) == 1


def test_the_check_also_refuses_under_compile():
    model = Toy(NO_HEADS["mixes positions"])
    with pytest.warns(RuntimeWarning, match="Found no head"):
        found = mx.compile(lambda: model_logprobs(model, INPUTS, INPUTS), model.state)()
    assert_same(found, whole(model, INPUTS, INPUTS), 1e-5)


def test_options_several_labels_and_half_precision():
    model, labels = Toy(), mx.stack([INPUTS, LABELS], axis=-1)
    options = {"temperature": mx.array([0.5, 2.0]), "softcap": 3.0, "ignore_index": -100}
    for dtype, tolerance in ((mx.float32, 1e-5), (mx.bfloat16, 1e-2)):
        model = copy.deepcopy(model)
        model.set_dtype(dtype)
        found = model_logprobs(model, INPUTS, labels, **options)
        assert_same(found, whole(model, INPUTS, labels, **options), tolerance)


def test_the_model_is_neither_changed_nor_kept():
    def parts(model):
        arrays = [id(x) for _, x in tree_flatten(model.parameters())]
        return arrays, [(id(x), type(x), dict(vars(x))) for x in model.modules()]

    model = Toy()
    before = parts(model)
    mx.eval(model_logprobs(model, INPUTS, LABELS))
    assert parts(model) == before
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.skipif(mx.is_available(mx.Device(mx.gpu)), reason="beside a GPU, MLX alone paces it")
def test_memory_stays_far_below_the_logits(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_POSITIONS", 64)
    model, ids = Toy(lambda x, _: 3 * mx.tanh(x / 3), vocab=2048), mx.zeros((2, 1024), mx.int32)
    mx.eval(model.parameters())
    step = nn.value_and_grad(model, lambda: model_logprobs(model, ids, ids).sum())
    assert peak_bytes(step) < ids.size * 2048 * 4 / 3


def test_bad_arguments_are_named():
    valid = {"model": Toy(), "inputs": INPUTS, "labels": LABELS}
    for name, value in {"model": print, "inputs": INPUTS[0], "labels": TEXTS}.items():
        with pytest.raises(ValueError, match=rf"\[model_logprobs\] {name}"):
            model_logprobs(**valid | {name: value})
    with pytest.raises(TypeError, match="temprature"):
        model_logprobs(**valid, temprature=2.0)
