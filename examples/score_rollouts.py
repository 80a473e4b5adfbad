"""Score a block model's rollouts, and take one step of reinforcement learning on them.

A block model draws its tokens in any order, each from an input that still has masks in it. So a
rollout is scored one pass at a time, on the input that the model saw in that pass. ModernBERT
stands in for a diffusion model.
"""

import mlx.core as mx
from mlx import nn
from mlx.optimizers import SGD

from mlx_commit import TopK, head_logprobs
from mlx_commit.decoding import Blocks, Sampling, Stopping, decode_blocks, masked_block_model
from mlx_commit.integrations.masked import load_masked

MODEL = "answerdotai/ModernBERT-base"
ROLLOUTS, TOKENS, IGNORED = 3, 4, -100

lm = load_masked(MODEL)
prompt = lm.encode("My favourite food is")[:-1]  # without the token that ends a text
mx.random.seed(0)
decoding = decode_blocks(
    masked_block_model(lm.model()),
    [prompt] * ROLLOUTS,
    Blocks(TOKENS, mask_id=lm.mask_id),
    Stopping(TOKENS),
    sampling=Sampling(1.0),
    commit=TopK(2),
)
rollouts = decoding.finish().results


def labels(step):
    """The tokens that a pass drew and kept, each at its place in the input."""
    kept = {len(prompt) + step.start + i: step.proposal[i] for i in step.accepted}
    return [kept.get(place, IGNORED) for place in range(len(step.input_ids))]


def logprobs(model):
    """Of each rollout. With one block, all the passes' inputs have the same length."""
    steps = [step for rollout in rollouts for step in rollout.steps]
    hidden = model.model(mx.array([step.input_ids for step in steps])).last_hidden_state
    token_ids = mx.array([labels(step) for step in steps])
    by_pass = head_logprobs(model.head(hidden), model.decoder, token_ids, ignore_index=IGNORED)
    return mx.zeros(ROLLOUTS).at[mx.array([step.row for step in steps])].add(by_pass.sum(axis=1))


# A toy reward, for long words. A rollout's advantage is how far it beats the others.
rewards = mx.array([len(lm.decode(rollout.token_ids)) for rollout in rollouts], mx.float32)
advantages = rewards - rewards.mean()


def loss(model):
    scored = logprobs(model)
    return -(advantages * scored).mean(), scored


model = lm.module
model.freeze()
model.decoder.unfreeze()
(_, before), gradients = nn.value_and_grad(model, loss)(model)
SGD(1e-4).update(model, gradients)

print("  drawn  scored  advantage  after a step")
for rollout, *figures in zip(rollouts, before, advantages, logprobs(model), strict=True):
    scored, advantage, after = (x.item() for x in figures)
    text = lm.decode(rollout.token_ids)
    print(f"{sum(rollout.logprobs):7.3f} {scored:7.3f} {advantage:10.2f} {after:13.3f}  {text!r}")
