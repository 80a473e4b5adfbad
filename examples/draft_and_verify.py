"""Count the passes that prompt-lookup drafts save on SmolLM2.

In float32, as on a CPU, the text stays the same. In bfloat16 a near tie can fall the other way.
"""

import sys

from mlx_commit.decoding import PromptLookup, decode_tokens
from mlx_commit.integrations.causal import load_causal

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = {
    "copy": "Repeat this text exactly:\nThe meeting has moved to Thursday at ten. Please bring the "
    "signed contract, two copies of the budget, and your notes from last week.",
    "json": 'Change the port to 9000 in this JSON:\n```json\n{\n  "host": "localhost",\n'
    '  "port": 8080,\n  "debug": false,\n  "name": "orders"\n}\n```',
    "open": "Why is the sky blue?",
}

lm = load_causal(MODEL)
print(f"{'prompt':<12}{'greedy passes':>14}{'draft passes':>14}  same tokens")
for name, text in PROMPTS.items():
    prompt = lm.encode(text)
    stopping = lm.stopping(prompt, max_tokens=56)
    model = lm.model()  # its KV cache of the prompt serves both decodes
    greedy = decode_tokens(model, prompt, stopping).finish().result
    draft = decode_tokens(model, prompt, stopping, drafter=PromptLookup()).finish().result
    same = draft.token_ids == greedy.token_ids
    print(f"{name:<12}{greedy.forward_passes:>14}{draft.forward_passes:>14}  {same}")
    print(f"    {lm.decode(draft.token_ids)!r}")
