"""Runs separate decodes of Llama models side by side, so that they share each matmul.

On a CPU, a pass over one token costs as much as one over a dozen, and MLX's small ops cost more
than the matmuls. So the models run in NumPy here, while each decode has a thread and runs its own
unchanged loop. This is for counting passes, not for timing them.
"""

import itertools
import queue
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.cache import KVCache

from mlx_commit.integrations.caches.limits import draft_limit

LONGEST_TEXT = 256


class Llama:
    """The arithmetic of an mlx-lm Llama with a tied head."""

    def __init__(self, module):
        self._args = args = module.args
        self._weights = tree_map(
            lambda x: np.asarray(x.astype(mx.float32)), module.model.parameters()
        )
        self._head_size = size = args.hidden_size // args.num_attention_heads
        angles = np.outer(range(LONGEST_TEXT), args.rope_theta ** (-np.arange(0, size, 2) / size))
        self._turns = np.float32([np.cos(angles), np.sin(angles)])
        self._mask = np.triu(np.full((LONGEST_TEXT, LONGEST_TEXT), -np.inf, np.float32), 1)

    def new_memory(self):
        """Room for the keys and values of one text."""
        layers, heads = self._args.num_hidden_layers, self._args.num_key_value_heads
        return np.zeros((layers, 2, heads, LONGEST_TEXT, self._head_size), np.float32)

    def logits(self, calls):
        """For each `(ids, start, memory)`, whose memory holds the `start` tokens before the ids."""
        ends = list(itertools.accumulate(len(ids) for ids, _, _ in calls))[:-1]
        places = [start + offset for ids, start, _ in calls for offset in range(len(ids))]
        table, turns = self._weights["embed_tokens"]["weight"], self._turns[:, places, None]
        x = table[[token for ids, _, _ in calls for token in ids]]
        for number, layer in enumerate(self._weights["layers"]):
            attention, mlp = layer["self_attn"], layer["mlp"]
            normed = self._normed(x, layer["input_layernorm"])
            queries, keys, values = (
                _linear(normed, attention[name]).reshape(len(x), -1, self._head_size)
                for name in ("q_proj", "k_proj", "v_proj")
            )
            heads = _rotated(queries, *turns), _rotated(keys, *turns), values
            by_call = zip(calls, *(np.split(each, ends) for each in heads), strict=True)
            seen = [self._attend(memory[number], at, *own) for (_, at, memory), *own in by_call]
            x = x + _linear(np.concatenate(seen), attention["o_proj"])
            normed = self._normed(x, layer["post_attention_layernorm"])
            half = _linear(normed, mlp["gate_proj"]) / 2
            silu = half * (1 + np.tanh(half))
            x = x + _linear(silu * _linear(normed, mlp["up_proj"]), mlp["down_proj"])
        return np.split(self._normed(x, self._weights["norm"]) @ table.T, ends)

    def _normed(self, x, norm):
        return (
            x / np.sqrt((x * x).mean(1, keepdims=True) + self._args.rms_norm_eps) * norm["weight"]
        )

    def _attend(self, memory, start, queries, keys, values):
        width, end = len(keys), start + len(keys)
        memory[:, :, start:end] = keys.swapaxes(0, 1), values.swapaxes(0, 1)
        keys, values = memory[:, :, None, :end]
        queries = queries.swapaxes(0, 1).reshape(len(keys), -1, width, self._head_size)
        scores = queries @ keys.swapaxes(2, 3) * self._head_size**-0.5 + self._mask[start:end, :end]
        weights = np.exp(scores - scores.max(3, keepdims=True))
        seen = weights @ values / weights.sum(3, keepdims=True)
        return seen.transpose(2, 0, 1, 3).reshape(width, -1)


def _linear(x, layer):
    return (layer["weight"] @ x.T).T


def _rotated(x, cos, sin):
    first, second = np.split(x, 2, axis=2)
    return np.concatenate([first * cos - second * sin, first * sin + second * cos], axis=2)


class StandIn:
    """A model for mlx-lm's loops and ours. Its cache only counts the tokens that a loop keeps."""

    layers = (None,)

    def __init__(self, logits_at):
        self._logits_at = logits_at

    def make_cache(self):
        return [KVCache()]

    def __call__(self, token_ids, cache):
        (layer,), blank = cache, mx.zeros((1, 1, token_ids.size, 1))
        start = layer.offset
        mx.eval(layer.update_and_fetch(blank, blank))
        return mx.array(self._logits_at(token_ids[0].tolist(), start, layer))[None]


def _asking(model, requests):
    memories, server = weakref.WeakKeyDictionary(), threading.current_thread()

    def logits_at(ids, start, cache):
        if cache not in memories:
            memories[cache] = model.new_memory()
        call = ids, start, memories[cache]
        if threading.current_thread() is server:
            return model.logits([call])[0]
        requests.put((model, call, reply := Future()))
        return reply.result()

    stand_in = StandIn(logits_at)
    # A decode would check the rollback under a lock, and wait for others that wait for the lock.
    assert draft_limit(stand_in, stand_in.make_cache()) > LONGEST_TEXT
    return stand_in


def together(decodes, target, drafter):
    """The result of each `decode(target, drafter)`, given stand-ins for the two `Llama`s."""
    requests = queue.SimpleQueue()
    stand_ins = _asking(target, requests), _asking(drafter, requests)
    mx.disable_compile()  # A trace that is left on a thread aborts the process when it exits.
    with ThreadPoolExecutor(len(decodes)) as pool:
        results = [pool.submit(decode, *stand_ins) for decode in decodes]
        for result in results:
            result.add_done_callback(lambda _: requests.put(None))
        running, waiting = len(decodes), []
        while running:
            waiting += filter(None, [requests.get() for _ in range(running)])
            # The drafter goes first, so that the decodes reach the target at the same time.
            model = drafter if any(each[0] is drafter for each in waiting) else target
            served = [each for each in waiting if each[0] is model]
            waiting, running = [each for each in waiting if each[0] is not model], len(served)
            _serve(model, served)
    mx.enable_compile()
    return [result.result() for result in results]


def _serve(model, requests):
    try:
        outputs = model.logits([call for _, call, _ in requests]) if requests else ()
    except BaseException as error:  # Ctrl-C too: a decode that is left waiting would never end.
        for *_, reply in requests:
            reply.set_exception(error)
    else:
        for (*_, reply), logits in zip(requests, outputs, strict=True):
            reply.set_result(logits)
