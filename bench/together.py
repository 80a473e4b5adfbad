"""Runs separate decodes of Llama models side by side, so that they share each matmul.

On a CPU, a pass over one token costs as much as one over a dozen. Each decode has a thread and its
own caches, and runs its own unchanged loop. This is for counting passes, not for timing them.
"""

import itertools
import queue
from concurrent.futures import Future, ThreadPoolExecutor

import mlx.core as mx


def logits_of(module, calls):
    """`module(ids, cache)` for each `(ids, cache)`, where the ids are a list."""
    ends = list(itertools.accumulate(len(ids) for ids, _ in calls))[:-1]
    x = module.model.embed_tokens(mx.array([[token for ids, _ in calls for token in ids]]))
    for number, layer in enumerate(module.layers):
        attention, normed, outputs = layer.self_attn, layer.input_layernorm(x), []
        heads = (
            mx.unflatten(project(normed), 2, (-1, attention.head_dim)).swapaxes(1, 2).split(ends, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        for (_, caches), queries, keys, values in zip(calls, *heads, strict=True):
            cache = caches[number]
            queries, keys = (attention.rope(each, offset=cache.offset) for each in (queries, keys))
            seen = cache.update_and_fetch(keys, values)
            outputs.append(
                mx.fast.scaled_dot_product_attention(
                    queries, *seen, scale=attention.scale, mask="causal"
                )
            )
        x = x + attention.o_proj(mx.concatenate(outputs, axis=2).swapaxes(1, 2).flatten(2))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    logits = module.model.embed_tokens.as_linear(module.model.norm(x)).split(ends, axis=1)
    mx.eval(logits)
    return logits


class _StandIn:
    def __init__(self, module, requests):
        self.layers, self._module, self._requests = module.layers, module, requests

    def __call__(self, token_ids, cache):
        reply = Future()
        self._requests.put((self._module, token_ids[0].tolist(), cache, reply))
        return reply.result()


def together(decodes, target, drafter):
    """The result of each `decode(target, drafter)`, given stand-ins for the two modules."""
    requests = queue.SimpleQueue()
    stand_ins = _StandIn(target, requests), _StandIn(drafter, requests)
    mx.disable_compile()  # A trace that is left on a thread aborts the process when it exits.
    with ThreadPoolExecutor(len(decodes)) as pool:
        results = [pool.submit(decode, *stand_ins) for decode in decodes]
        for result in results:
            result.add_done_callback(lambda _: requests.put(None))
        running, waiting = len(decodes), []
        while running:
            waiting += filter(None, [requests.get() for _ in range(running)])
            # The drafter goes first, so that the decodes reach the target at the same time.
            module = drafter if any(each[0] is drafter for each in waiting) else target
            served = [each for each in waiting if each[0] is module]
            waiting, running = [each for each in waiting if each[0] is not module], len(served)
            _serve(module, served)
    mx.enable_compile()
    return [result.result() for result in results]


def _serve(module, requests):
    try:
        outputs = logits_of(module, [request[1:3] for request in requests]) if requests else ()
    except BaseException as error:  # Ctrl-C too: a decode that is left waiting would never end.
        for *_, reply in requests:
            reply.set_exception(error)
    else:
        for (*_, reply), logits in zip(requests, outputs, strict=True):
            reply.set_result(logits)
