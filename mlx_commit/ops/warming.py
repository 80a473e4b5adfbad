"""Compiling and checking the GPU kernels before a request has to wait for them."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import mlx.core as mx

from ..backends.streams import StreamOrDevice
from .acceptance import Proposal
from .drafts import verify_drafts
from .embedding import expected_embedding
from .logprobs import token_logprobs, top_tokens
from .options import Options
from .policy import CommitPolicy
from .rules import DraftMatch, Threshold, TopK
from .sampling import sample_tokens
from .stats import token_probabilities, token_stats, top_two_margin
from .step import CommitState, commit_step
from .tables import Table

_SAMPLING = "sample_tokens", "token_stats", "top_tokens", "token_logprobs"


def warm_up(
    *ops: str,
    dtype: mx.Dtype = mx.bfloat16,
    id_dtype: mx.Dtype = mx.int32,
    table: Any = None,
    stream: StreamOrDevice = None,
) -> None:
    """Compile and check now every kernel that these ops use, whatever their sizes and options.

    A GPU otherwise does so at the first call of each. It leaves the random state alone.

    Args:
        ops: Names of ops, or "rules" for all the acceptance rules. By default, those of a sampler:
            "sample_tokens", "token_stats", "top_tokens" and "token_logprobs". "head_logprobs"
            includes the backward pass, which "token_logprobs" shares. "sample_tokens" and
            "verify_drafts" include `DraftMatch`, which judges drafts that have no logits.
        dtype: The type of the logits.
        id_dtype: The type of the arrays of token ids that will be passed, such as ``recent_ids``.
            Drafts and other single tokens may also be int32, or uint32 as MLX draws them.
        table: The table that "expected_embedding" will read.
    """
    vocab = 16 if table is None else len(getattr(table, "weight", table))
    logits, ids = mx.zeros((1, 2, vocab), dtype), mx.zeros((1, 2), id_dtype)
    key = mx.random.key(0)
    tokens = [ids.astype(kind) for kind in dict.fromkeys([mx.int32, mx.uint32, id_dtype])]
    stops: list[Any] = [(), ids]

    def stats() -> Any:
        return token_stats(logits, key=key, stream=stream)

    def matches() -> list[mx.array]:
        return [
            DraftMatch(stop_ids)(Proposal(drawn, draft_ids=drafts), stream=stream)
            for drawn, drafts, stop_ids in product(tokens, tokens, stops)
        ]

    def verified() -> list[Any]:
        verify = partial(verify_drafts, logits, key=key, stream=stream)
        forms = product(tokens, (None, logits[:, :1]), ("token", "block"), stops)
        return [
            verify(drafts[:, :1], drafter, method=method, stop_token_ids=stop_ids)
            for drafts, drafter, method, stop_ids in forms
        ]

    def rules() -> list[mx.array]:
        proposal = Proposal.from_stats(stats())
        return [rule(proposal, stream=stream) for rule in (Threshold(), TopK(1))] + matches()

    def embeddings() -> list[mx.array]:
        # The product of the exact form is MLX's own, and is not worth running.
        rounded = Table.of("warm_up", table, vocab).dtype
        exact = token_probabilities(logits, dtype=rounded, stream=stream)
        return [exact, expected_embedding(logits, table, resolution=1, stream=stream)]

    def gradient() -> Any:
        pull_back = mx.grad(lambda x, ids: token_logprobs(x, ids, stream=stream).sum())
        return [pull_back(logits, x) for x in tokens]

    calls: dict[str, Callable[[], Any]] = {
        "token_stats": lambda: [token_stats(logits, token_ids=x, stream=stream) for x in tokens],
        "sample_tokens": lambda: [
            *(sample_tokens(logits, top=top, key=key, stream=stream) for top in (0, 1)),
            matches(),
        ],
        "top_tokens": lambda: top_tokens(logits, 1, stream=stream),
        "token_logprobs": lambda: [token_logprobs(logits, x, stream=stream) for x in tokens],
        "head_logprobs": gradient,
        "token_probabilities": lambda: [
            token_probabilities(logits, dtype=output, stream=stream)
            for output in {dtype, mx.float32}
        ],
        "top_two_margin": lambda: top_two_margin(logits, stream=stream),
        "expected_embedding": embeddings,
        "verify_drafts": lambda: [verified(), matches()],
        "commit_step": lambda: commit_step(
            stats(), CommitState.initial(1, 2), CommitPolicy(), stream=stream
        ),
        "rules": rules,
    }
    calls["head_stats"] = calls["token_stats"]
    for name in ops:
        if name not in calls:
            raise ValueError(f"[warm_up] Unknown op {name!r}. Name any of: {', '.join(calls)}.")
    mx.eval([calls[name]() for name in ops or _SAMPLING])
    # A list from Python is int32, so each kind of list may come in either type.
    lists = [ids.astype(kind) for kind in dict.fromkeys([mx.int32, id_dtype])]
    for recent, generated, suppressed, biased in product(lists, repeat=4):
        edits: Options = {"recent_ids": recent, "generated_ids": generated, "presence_penalty": 1.0}
        edits |= {"suppress_ids": suppressed, "logit_bias": (biased, ids), "top_k": 1}
        mx.eval(token_stats(logits, key=key, stream=stream, **edits))
