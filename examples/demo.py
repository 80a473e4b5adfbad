"""Fill a text's masks, then decide again on the same logits: op by op, and with the fused ops.

python examples/demo.py ["A text with [MASK] holes."]
"""

import sys
from functools import partial

import mlx.core as mx

import mlx_commit
from mlx_commit import CommitPolicy, CommitState, commit_step, token_stats
from mlx_commit.benchmark import baseline
from mlx_commit.benchmark.timing import median_seconds
from mlx_commit.cli.tables import print_table
from mlx_commit.integrations.masked import load_masked

MODEL = "answerdotai/ModernBERT-base"
TEXT = "The capital [MASK] France is [MASK]."
# Waiting would not change a masked model's input, so a fill jumps at once.
POLICY = CommitPolicy(max_ponder_steps=1)


def fused(logits, suppress_ids, state, limits):
    remaining, active, valid = limits
    stats = token_stats(logits, temperature=0, suppress_ids=suppress_ids)
    decision, _ = commit_step(
        stats, state, POLICY, remaining_lengths=remaining, active_rows=active, valid_mask=valid
    )
    return decision


def op_by_op(logits, suppress_ids, state, limits):
    stats = baseline.token_stats(baseline.scores(logits, suppress_ids=suppress_ids), key=None)
    return baseline.step(stats, state, limits, POLICY)


def committed(decision):
    return decision.commit_token_ids[0, : decision.commit_lengths.item()].tolist()


def main(text=TEXT, model=MODEL):
    lm = load_masked(model)
    passes = []

    def recording(token_ids, positions):
        passes.append(lm.model()(token_ids, positions))
        return passes[-1]

    steps = list(lm.fill(text, commit=POLICY, model=recording))

    rows, same = [], True
    for step, logits in zip(steps, passes, strict=True):
        holes, vocab = logits.shape
        limits = mx.array([holes]), mx.array([True]), mx.ones((1, holes), mx.bool_)
        inputs = logits[None], lm.special_ids, CommitState.initial(1, holes), limits
        plain, ours = op_by_op(*inputs), fused(*inputs)
        same &= all(map(mx.array_equal, plain, ours))
        # A fill cuts a jump short where two holes touch.
        same &= committed(ours)[: step.length] == list(step.token_ids)

        seconds = median_seconds({way: partial(way, *inputs) for way in (op_by_op, fused)})
        tokens = [repr(lm.token_text(committed(decision))) for decision in (plain, ours)]
        times = [f"{seconds[way] * 1e3:.3f} ms" for way in (op_by_op, fused)]
        ratio = f"{seconds[op_by_op] / seconds[fused]:.1f}x"
        rows.append([step.number, f"{holes} x {vocab}", *tokens, *times, ratio])

    print(f"From that run's logits to each decision ({mlx_commit.active_backend()} backend):\n")
    headings = ["step", "logits", "op by op commits", "fused commits", "op by op", "fused", "ratio"]
    print_table(headings, rows, left=4)
    print("The decisions are the same." if same else "THE DECISIONS DIFFER.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
