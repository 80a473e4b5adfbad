"""Patched, mlx-lm's trainer and its perplexity give the same numbers from chunks of the logits."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.optimizers import SGD
from mlx_lm import lora, perplexity
from mlx_lm.tuner import TrainingArgs, linear_to_lora_layers, trainer

from mlx_commit import patch
from mlx_commit.integrations.patching.lm import training
from mlx_commit.ops import chunks
from tests.conformance.arrays import assert_same
from tests.integrations import architectures

pytestmark = pytest.mark.usefixtures("native")

LOSS = "mlx_lm.tuner.trainer.default_loss"
# Each text's tokens, and where its prompt ends.
TEXTS = [([(7 * row + 3 * i) % 90 for i in range(12 + 5 * row)], row) for row in range(4)]


@pytest.fixture
def any_size_pays(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_POSITIONS", 16)
    monkeypatch.setattr(training, "CHUNK_POSITIONS", 1)
    monkeypatch.setattr(training, "_FEWEST_LOGITS", 1)


def granite():
    model = architectures.build("granite", logits_scaling=3.0, num_hidden_layers=1).freeze()
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 2.0, "dropout": 0.2})
    return model


@pytest.mark.usefixtures("any_size_pays")
def test_training_and_validation_give_the_hosts_losses_and_adapters(monkeypatch, tmp_path):
    def fine_tune():
        model, path = granite(), tmp_path / "adapters.safetensors"
        np.random.seed(0)
        with monkeypatch.context() as context:
            context.setattr(mx, "compile", lambda step, **_: step)  # A CPU takes half a minute.
            lora.train(model, SGD(1.0), TEXTS, TEXTS, TrainingArgs(2, 3, adapter_file=path))
        adapters = [x for _, x in sorted(mx.load(str(path)).items())]
        mx.eval(adapters)
        return [mx.array(lora.evaluate(model, TEXTS, 2, -1)), *adapters]

    expected = fine_tune()
    with patch("mlx_lm") as applied:
        assert_same(fine_tune(), expected, 1e-5)
    # Three steps, and three validations of two batches.
    assert (applied.served, applied.declined) == ({LOSS: 9}, {})


@pytest.mark.usefixtures("any_size_pays")
def test_a_users_loss_is_left_alone_and_the_hosts_is_known_by_any_name():
    hosts = trainer.default_loss
    with patch("mlx_lm") as applied:
        own = trainer.evaluate(granite(), TEXTS, 2, 1, loss=lambda *_: (mx.array(7.0), mx.array(1)))
        assert (own, applied.served) == (7, {})
        trainer.evaluate(granite(), TEXTS, 2, 1, 64, hosts)
        trainer.evaluate(granite(), TEXTS, 2, 1, loss=trainer.default_loss)
    assert applied.served == {LOSS: 2}


@pytest.mark.usefixtures("any_size_pays")
def test_perplexity_and_what_it_prints(capsys):
    model, data = granite().eval(), mx.random.randint(0, 90, (5, 20), key=mx.random.key(0))
    expected, printed = perplexity.eval_ppl(model, data, 2), capsys.readouterr()
    with patch("mlx_lm") as applied:
        assert perplexity.eval_ppl(model, data, 2) == pytest.approx(expected, rel=1e-5)
    assert capsys.readouterr() == printed
    assert applied.served == {"mlx_lm.perplexity.eval_ppl": 1}


def bigram(vocab, dim):
    return nn.Sequential(nn.Embedding(vocab, dim), nn.Linear(dim, vocab))


@pytest.mark.parametrize(
    ("make", "positions", "declined"),
    [
        (lambda: bigram(2**14, 8), 2048, None),
        (lambda: bigram(2**12, 8), 2048, training.SMALL_LOGITS),
        (lambda: bigram(2**17, 8), 256, training.SMALL_LOGITS),
        # The gradient of so wide a head would outweigh the logits.
        (lambda: bigram(2**16, 160), 288, training.SMALL_LOGITS),
        (lambda: bigram(2**14, 8).__call__, 2048, training.NO_HEAD),
    ],
)
def test_the_host_keeps_its_loss_where_ours_would_not_pay(make, positions, declined):
    batch, lengths = mx.zeros((1, positions + 1), mx.int32), mx.array([[0, positions]])
    with patch("mlx_lm") as applied:
        trainer.default_loss(make(), batch, lengths)  # Lazy.
    assert applied.declined == ({declined.reason: 1} if declined else {})
    assert applied.served == ({} if declined else {LOSS: 1})


def test_a_host_with_another_loss_keeps_it(monkeypatch):
    hosts = trainer.default_loss

    def default_loss(model, batch, lengths):
        return hosts(model, batch, lengths - 1)

    monkeypatch.setattr(trainer, "default_loss", default_loss)
    with pytest.warns(RuntimeWarning, match="fine-tuning in less memory"):
        applied = patch("mlx_lm")
    with applied:
        assert applied.skipped[LOSS] == "has changed its results"
        assert "mlx_lm.tuner.trainer.train" not in applied.functions
