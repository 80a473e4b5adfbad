"""Count the passes that prompt-lookup drafts save on SmolLM2. The text stays the same."""

from mlx_commit.decoding import PromptLookup, decode_tokens
from mlx_commit.integrations.causal import load_causal

PROMPTS = {
    "copy": "Repeat this text exactly:\nThe meeting has moved to Thursday at ten. Please bring the "
    "signed contract, two copies of the budget, and your notes from last week.",
    "spelling": "Fix the spelling mistakes in this text:\nWe recieved your letter on Monday and "
    "will send the goods tomorow. Please tell us if the adress has changed, becuase the last "
    "parcel came back.",
    "grammar": "Correct the grammar: My brother have two dogs. Every morning he take them to the "
    "park, and they runs after the ball until they is tired.",
    "json": 'Change the port to 9000 in this JSON:\n```json\n{\n  "host": "localhost",\n'
    '  "port": 8080,\n  "debug": false,\n  "name": "orders"\n}\n```',
    "tense": "Rewrite in the past tense: The cat sits on the warm mat and watches the birds that "
    "fly over the garden wall.",
    "docstring": "Add a docstring to this function:\n```python\ndef area(width, height):\n"
    "    return width * height\n```",
    "open": "Why is the sky blue?",
}

lm = load_causal("HuggingFaceTB/SmolLM2-135M-Instruct")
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
