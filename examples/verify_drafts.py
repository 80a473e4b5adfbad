"""Sample from SmolLM2 with a 4-bit copy of itself as the drafter.

The drafter guesses a few tokens, the target scores them all in one pass, and `verify_drafts` keeps
a prefix, so that the text follows the target's distribution exactly. This counts the target's
passes, not seconds: a drafter saves time only where it is much cheaper than its target.
"""

import mlx.core as mx
import mlx.nn as nn

from mlx_commit import token_stats, verify_drafts
from mlx_commit.integrations.causal import load_causal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {"temperature": 0.8, "top_p": 0.95}
DRAFTS, TOKENS = 4, 24

lm, small_lm = load_causal(MODEL), load_causal(MODEL)
nn.quantize(small_lm.module, bits=4)
# Each maps (tokens, n) to the logits after the last n, and rewinds its KV cache as needed.
target, drafter = lm.model(), small_lm.model()

mx.random.seed(0)
prompt = tuple(lm.encode("Why is the sky blue?"))
stop_ids = list(lm.tokenizer.eos_token_ids)
text, passes = prompt, 0
while len(text) < len(prompt) + TOKENS and text[-1] not in stop_ids:
    drafts, draft_logits = (), []
    for _ in range(DRAFTS):
        draft_logits.append(drafter(text + drafts, 1))
        drafts += (token_stats(draft_logits[-1], **OPTIONS).sampled_ids.item(),)

    token_ids, lengths = verify_drafts(
        target(text + drafts, DRAFTS + 1)[None],
        mx.array([drafts]),
        mx.concatenate(draft_logits)[None],
        method="block",
        stop_token_ids=stop_ids,
        **OPTIONS,
    )
    committed = tuple(token_ids[0, : lengths.item()].tolist())
    print(f"drafted {lm.decode(drafts)!r:<40} committed {lm.decode(committed)!r}")
    text, passes = text + committed, passes + 1

print(lm.decode(text[len(prompt) :]))
print(f"{len(text) - len(prompt)} tokens in {passes} passes of the target")
