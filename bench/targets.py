"""Every target of speed and memory, with its limit on each kind of device. None is no limit.

The GPU limits were set for an NVIDIA H100, and none has been measured.
"""

from typing import NamedTuple

AT_LEAST, AT_MOST = ">=", "<="


class Target(NamedTuple):
    bound: str
    cpu: float | None
    gpu: float | None
    unit: str = "x"


_ROWS = {
    # The commit step. Its floor is one launch for each call, and the drop-in step makes four.
    "drop-in ops chained, 1 x 256: time over one trivial op": (AT_MOST, 4, None),
    "commit_step, 1 x 256: time over one trivial op": (AT_MOST, 2, None),
    # So near the floor, these say how slow a machine makes the baseline, and have no limit.
    "drop-in ops chained, 1 x 256: faster than eager": (AT_LEAST, None, None),
    "commit_step, 1 x 256: faster than eager": (AT_LEAST, None, None),
    "commit_step, 1 x 256: faster than compiled": (AT_LEAST, None, None),
    "commit_step, 256 x 1024: faster than compiled": (AT_LEAST, 40, None),
    "commit_step: time over an empty kernel": (AT_MOST, None, 1.5),
    # Statistics of logits. Their floor is one read.
    "token_stats, 32 x 262144: faster than compiled": (AT_LEAST, 150, 5),
    "token_stats, 256 x 262144: faster than compiled": (AT_LEAST, None, 10),
    "token_stats, 256 x 262144: faster than torch.compile": (AT_LEAST, None, 2),
    "token_stats, 256 x 262144: share of bandwidth in kernel time": (AT_LEAST, None, 65, "%"),
    "token_stats, 2048 x 262144: share of bandwidth": (AT_LEAST, None, 85, "%"),
    "token_stats, softcap, 2048 x 262144: share of bandwidth": (AT_LEAST, None, 60, "%"),
    "token_stats: time over one thread's read": (AT_MOST, 3, None),
    "token_stats: extra memory over the logits": (AT_MOST, 2, 2, "%"),
    "a narrow launch: faster than plain MLX at its best": (AT_LEAST, None, 1),
    # Ten times the work, and a fifth more for noise and for leaving the cache.
    "ten times the size: time": (AT_MOST, 12, 12),
    # The options of a request.
    "a softcap: time over plain token_stats": (AT_MOST, 2, None),
    "filters: time over plain token_stats": (AT_MOST, 3, None),
    "top_p on flat logits: time over plain token_stats": (AT_MOST, 3, None),
    "shared request options: time over plain token_stats": (AT_MOST, 1.5, None),
    "request options by row: time over plain token_stats": (AT_MOST, 1.5, None),
    "mixed rows: time over the costliest setting": (AT_MOST, 1.2, 1.2),
    # Serving.
    "top_tokens: time over token_stats": (AT_MOST, 2, 2),
    "sample_tokens with top=20: time over token_stats": (AT_MOST, 1.3, 1.3),
    "verify_drafts: time over token_stats": (AT_MOST, 3, 3),
    "block verification: time over the token method": (AT_MOST, 1.2, 1.2),
    "launches in a BatchSampler step with every option": (AT_MOST, 8, 8, ""),
    "launches in a BatchSampler step with every option: the most over the fewest": (AT_MOST, 1, 1),
    "a BatchSampler step with penalties: time at 8,000 tokens over 100": (AT_MOST, 1.3, 1.3),
    "a BatchSampler step beside a bias of 49,000 entries: time over one without": (AT_MOST, 2, 2),
    # Python's time on the Metal path, which any machine can measure.
    "building token_stats with top_p: time over mlx-lm's sampler": (AT_MOST, 5, 5),
    "building drop-in ops chained: time over eager": (AT_MOST, 0.45, 0.45),
    "building commit_step: time over eager": (AT_MOST, 0.2, 0.2),
    "building a BatchSampler step: time over mlx-lm's 8 samplers": (AT_MOST, 1, 1),
    "building a BatchSampler step with penalties: time at 8,000 tokens over 100": (
        AT_MOST,
        1.3,
        1.3,
    ),
    "building patched sampling for 8 requests: time over mlx-lm's": (AT_MOST, 1, 1),
    "building patched sampling for one request with top_p: time over mlx-lm's": (AT_MOST, 5, 5),
    "a patched mlx-lm step: graph nodes at 32 requests over 2": (AT_MOST, 1, 1),
    "memory gained on the Metal path under mixed requests": (AT_MOST, 150, 150, " MB"),
    "steps that trace again under a realistic mix": (AT_MOST, 1, 1, "%"),
    # The output head and the embedding table.
    "sparse expected_embedding, unsure model: faster than the product": (AT_LEAST, 10, 10),
    "sparse expected_embedding, sure model: faster than the product": (AT_LEAST, 100, 100),
    "sparse expected_embedding on ModernBERT: mean error": (AT_MOST, 1, None, "%"),
    "sparse expected_embedding on ModernBERT: worst error": (AT_MOST, 5, None, "%"),
    "head_stats, 1024 positions: time over the matmul": (AT_MOST, 1.1, 1.1),
    "head_stats, 1024 positions: memory over 256 positions'": (AT_MOST, 1.1, 1.1),
    # Scoring.
    "token_logprobs and its gradient: memory over the logits": (AT_MOST, 1.1, 1.1),
    "token_logprobs and its gradient: faster than compiled cross_entropy": (AT_LEAST, 10, None),
    "token_logprobs and its gradient: time over one copy": (AT_MOST, 3, None),
    "token_logprobs and its gradient: time over mx.fast.cross_entropy": (AT_MOST, None, 1.2),
    "head_logprobs and its gradients, 4096 positions: less memory than plain MLX": (AT_LEAST, 8, 8),
    "head_logprobs and its gradients, 4096 positions: memory over 512 positions'": (
        AT_MOST,
        1.25,
        1.25,
    ),
    # Computing the logits again makes four matmuls.
    "head_logprobs and its gradients: time over three matmuls": (AT_MOST, 1.4, 1.4),
    "the gradient of head_stats' entropy, 2048 positions: memory over 512's": (AT_MOST, 1.25, 1.25),
    # Fine-tuning with LoRA, through `mlx-commit run mlx_lm.lora`.
    "mlx_lm.lora, SmolLM2: memory saved over the size of the logits": (AT_LEAST, 2, 2),
    "mlx_lm.lora, SmolLM2: a step over the host's": (AT_MOST, 1.15, 1.15),
    "mlx_lm.lora, 150,000 tokens on a small body: memory over the host's": (AT_MOST, 0.333, 0.333),
    # Our loops, with a model that costs nothing.
    # The floor is the step's ops, and the proposal and fresh noise as Python ints for the model.
    "a decode_canvas step: time over its floor": (AT_MOST, 1.5, None),
    "a drafted pass: time at 320,000 tokens of context over 32,000": (AT_MOST, 1.2, 1.2),
    "1,024 rows with their own thresholds: time over one rule": (AT_MOST, 1.3, 1.3),
    "memory kept for a released request": (AT_MOST, 0, 0, " B"),
    # Drafts from a request's own text.
    "guessing and sizing: Python's time a pass": (AT_MOST, 0.2, 0.2, " ms"),
    "indexing a prompt of 32,000 tokens": (AT_MOST, 60, 60, " ms"),
    "replayed edits at measured costs: speed over that at told costs": (AT_LEAST, 0.95, 0.95),
    "replayed edits where drafts cannot pay: speed over no drafts": (AT_LEAST, 0.97, 0.97),
    "decode_tokens, an edit: tokens a second over no drafts": (AT_LEAST, 3.5, 3.5),
    "decode_tokens, chats: tokens a second over no drafts": (AT_LEAST, 1, 1),
    # With a model. SmolLM2 135M drafts 6 tokens for 360M.
    "tokens a pass over mlx-lm's, temperature 1, top_p 0.95": (AT_LEAST, 1.55, 1.55),
    "tokens a pass over mlx-lm's, temperature 0.7, top_p 0.9": (AT_LEAST, 1.3, 1.3),
    "tokens a pass, patched mlx-lm over unpatched": (AT_LEAST, 1.55, 1.55),
    "tokens a pass, patched mlx-vlm over unpatched": (AT_LEAST, 1, 1),
    "patched, eight samplers: a step over a greedy one": (AT_MOST, 1.03, None),
    "a masked diffusion model's sampling: faster patched": (AT_LEAST, 20, 1),
    # Tokens a second through `mlx-commit run mlx_lm.server`, with SmolLM2 135M in float32.
    "mlx_lm.server, one edit: faster than unpatched": (AT_LEAST, 3, None),
    "mlx_lm.server, one edit with its prompt: faster than unpatched": (AT_LEAST, 2.5, None),
    "mlx_lm.server, two edits at once: faster than unpatched": (AT_LEAST, 1.5, None),
    "mlx_lm.server: speed over unpatched": (AT_LEAST, 0.97, 0.97),
    # The floor is the head's matmul, and then one read of most of the table.
    "a sparse DiffusionGemma step: time over its head": (AT_MOST, 1.3, 1.7),
    "a sparse DiffusionGemma step: memory": (AT_MOST, 350, 350, " MB"),
    # The fallback, which should cost what the same work written op by op does.
    "pure MLX: time over eager": (AT_MOST, 1.25, None),
    "pure MLX: memory over eager": (AT_MOST, 1.25, None),
    # These do more than their baselines. docs/performance.md says what, and why.
    "pure-MLX token_logprobs: time over eager": (AT_MOST, 1.4, None),
    "pure-MLX token_logprobs: memory over eager": (AT_MOST, 1.25, None),
    "pure-MLX EntropyBound: time over eager": (AT_MOST, 2, None),
    "pure-MLX token_probabilities: time over eager": (AT_MOST, 1.25, None),
    "pure-MLX token_probabilities: memory over eager": (AT_MOST, 1.75, None),
    "pure-MLX expected_embedding: time over eager": (AT_MOST, 4, None),
    "pure-MLX expected_embedding: memory over eager": (AT_MOST, 10, None),
    "our kernels: faster than pure MLX": (AT_LEAST, None, 1),
    "the slowest first-use check, without its compilation": (AT_MOST, 0.3, None, " s"),
}
TARGETS = {name: Target(*row) for name, row in _ROWS.items()}
