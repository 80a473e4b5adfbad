"""Count the passes that prompt-lookup drafts save on SmolLM2. The text stays the same."""

from mlx_commit.decoding import PromptLookup, decode_tokens
from mlx_commit.integrations.causal import load_causal

PROMPTS = {
    "copy": "Repeat this sentence exactly: The lighthouse keeper climbed the narrow stairs every "
    "evening, lit the great lamp, and watched the ships pass safely through the strait.",
    "edit prose": "Correct the grammar: She go to the market every Saturday morning to buy fresh "
    "vegetables, and then she walk home along the river with her two dogs.",
    "edit code": "Rename the function to add_all in this code:\n\ndef total(numbers):\n"
    "    result = 0\n    for number in numbers:\n        result += number\n    return result",
    "reword": "Rewrite in the past tense: The cat sits on the warm mat and watches the birds that "
    "fly over the garden wall.",
    "open": "Why is the sky blue?",
}

lm = load_causal("HuggingFaceTB/SmolLM2-135M-Instruct")
print(f"{'prompt':<12}{'greedy passes':>14}{'draft passes':>14}  same tokens")
for name, text in PROMPTS.items():
    prompt = lm.encode(text)
    stopping = lm.stopping(prompt, max_tokens=32)
    model = lm.model()  # its KV cache of the prompt serves both decodes
    greedy = decode_tokens(model, prompt, stopping).finish().result
    draft = decode_tokens(model, prompt, stopping, drafter=PromptLookup()).finish().result
    same = draft.token_ids == greedy.token_ids
    print(f"{name:<12}{greedy.forward_passes:>14}{draft.forward_passes:>14}  {same}")
