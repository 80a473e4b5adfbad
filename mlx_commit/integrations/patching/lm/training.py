"""The losses of mlx-lm's trainer and of its perplexity, without the logits of a whole batch."""

import inspect
import io
import math
import pkgutil
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.utils import tree_flatten

from mlx_commit.integrations.heads import find_ending, model_logprobs
from mlx_commit.integrations.patching import payoff
from mlx_commit.integrations.patching.hook import Declined, Function, Hook
from mlx_commit.integrations.patching.swaps import hosts_own
from mlx_commit.ops.chunks import CHUNK_POSITIONS

SMALL_LOGITS = Declined("logits too small to be worth computing in chunks")
NO_HEAD = Declined("a model whose head was not found")

_FEWEST_LOGITS = 2**24
_IGNORED = -100


def default_loss(model: Any, batch: mx.array, lengths: mx.array) -> Any:
    """Each row of `lengths` holds the first and the last position that count."""
    inputs = batch[:, :-1]
    if declined := _reason_to_decline(model, inputs.size):
        return declined
    positions = mx.arange(1, batch.shape[1])
    counts = (positions >= lengths[:, :1]) & (positions <= lengths[:, 1:])
    labels = mx.where(counts, batch[:, 1:].astype(mx.int32), _IGNORED)
    logprobs = model_logprobs(model, inputs, labels, ignore_index=_IGNORED)
    return -logprobs.sum() / counts.sum(), counts.sum()


def with_our_loss(run: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`train` and `evaluate` hold the host's loss as a default argument, out of a hook's reach."""
    call = inspect.signature(run).bind(*args, **kwargs)
    call.apply_defaults()
    if call.arguments["loss"] is not hosts_own(_LOSS.path):
        return NotImplemented
    call.arguments["loss"] = pkgutil.resolve_name(_LOSS.path)
    return run(*call.args, **call.kwargs)


def eval_ppl(model: Any, data: mx.array, batch_size: int = 8) -> Any:
    """The perplexity and its standard error."""
    if declined := _reason_to_decline(model, data[:batch_size, 1:].size, differentiates=False):
        return declined
    starts, losses = range(0, len(data), batch_size), []
    for start in starts:
        batch = data[start : start + batch_size]
        losses.append(-model_logprobs(model, batch[:, :-1], batch[:, 1:]))
        mx.eval(losses[-1])
        print(f"  Processed {len(losses)}/{len(starts)} batches...", end="\r")
    print()
    every = mx.concatenate(losses)
    perplexity = math.exp(float(every.mean()))
    return perplexity, perplexity * float(every.std(ddof=1)) / math.sqrt(every.size)


def _reason_to_decline(model: Any, positions: int, differentiates: bool = True) -> Declined | None:
    if payoff.on_trial.get():
        return None
    # On a GPU the host's loss holds the logits only once, and MLX queues several of our chunks.
    if positions <= CHUNK_POSITIONS * (1 if payoff.beats_a_reduction() else 4):
        return SMALL_LOGITS
    if not isinstance(model, Module) or (ending := find_ending(model)) is None:
        return NO_HEAD
    least = _FEWEST_LOGITS
    if differentiates and model.training:
        # A head that is trained costs us a float32 sum of its gradient, and each chunk's share.
        trained = dict(tree_flatten(model.trainable_parameters())).values()
        least = max([least, *(2 * x.size for x in trained if ending.vocab in x.shape)])
    return SMALL_LOGITS if positions * ending.vocab < least else None


class _Toy(Module):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.embedding = Embedding(8, 4)

    def __call__(self, inputs: mx.array) -> mx.array:
        logits: mx.array = self.embedding.as_linear(3 * self.embedding(inputs))
        return logits


def _texts() -> mx.array:
    return mx.random.randint(0, 8, (3, 6))


def _try_loss(loss: Function) -> Iterator[Any]:
    yield loss(_Toy(), _texts(), mx.array([[0, 6], [2, 4], [1, 2]]))


def _try_perplexity(perplexity: Function) -> Iterator[Any]:
    with redirect_stdout(io.StringIO()):
        found = perplexity(_Toy(), _texts(), 2)
    yield type(found), mx.log(mx.array(found))


def _runner_hook(name: str, gain: str) -> Hook:
    path = f"mlx_lm.tuner.trainer:{name}"

    def check() -> str | None:
        loss = inspect.signature(hosts_own(path)).parameters["loss"].default
        return None if loss is hosts_own(_LOSS.path) else "has another default loss"

    return Hook(
        path,
        with_our_loss,
        check=check,
        needs=_LOSS,
        wraps=True,
        optional=True,
        gain=gain,
        counted=False,
    )


_TRAINING = "fine-tuning in less memory"
_LOSS = Hook(
    "mlx_lm.tuner.trainer:default_loss", default_loss, _try_loss, optional=True, gain=_TRAINING
)
HOOKS = (
    _LOSS,
    _runner_hook("train", _TRAINING),
    _runner_hook("evaluate", "validation in less memory"),
    Hook(
        "mlx_lm.perplexity:eval_ppl",
        eval_ppl,
        _try_perplexity,
        optional=True,
        gain="perplexity in less memory",
    ),
)
