"""Both hosts' servers over HTTP on loopback, started by `mlx-commit run` and without it."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.integrations import saved_models, tiny_models
from tests.integrations.patching.servers import serving

TOKENS = 10
WATCHED = "tests.integrations.patching.serve"
LOGPROBS = {"logprobs": True, "top_logprobs": 4}
# Each of these has one possible text.
CERTAIN = [
    {"temperature": 0.0},
    {"temperature": 0.0, **LOGPROBS},
    {"temperature": 0.0, "repetition_penalty": 1.5, "logit_bias": {"7": 0.5}, **LOGPROBS},
    {"temperature": 0.0, "presence_penalty": 1.0, "frequency_penalty": 0.5},
    {"temperature": 1.5, "top_k": 1, **LOGPROBS},
    {"temperature": 0.7, "top_p": 0.001},
]
RANDOM = [{"temperature": 1.0, "top_k": 3, **LOGPROBS}, {"temperature": 0.8, "top_p": 0.9}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = saved_models.save_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=256)
    tokenizer = tiny_models.tokenizer()
    tokenizer.chat_template = tiny_models.PROMPT
    tokenizer.save_pretrained(folder)
    return str(folder)


def choice_of(server, body):
    return server.ask("<5>", **body).choices[0].to_dict()


def top_logprobs(choice):
    """For each position, by token. Unpatched on a CPU, mlx-lm lists them in no order."""
    positions = (choice.get("logprobs") or {}).get("content", [])
    return [{x["token"].strip(): x["logprob"] for x in each["top_logprobs"]} for each in positions]


@pytest.mark.parametrize("host", ["mlx_lm", "mlx_vlm"])
def test_concurrent_requests_get_the_unpatched_answers_from_our_kernels(host, model, tmp_path):
    kernels, output = tmp_path / "kernels", tmp_path / "patched"
    arguments = [f"{host}.server", "--model", model]
    common = {"model": model, "max_tokens": TOKENS}
    never_end = {str(tiny_models.EOS_ID): -100}
    bodies = [
        common | settings | {"logit_bias": never_end | settings.get("logit_bias", {})}
        for settings in CERTAIN + RANDOM
    ]
    with (
        serving(arguments, tmp_path / "unpatched") as unpatched,
        serving([WATCHED, kernels, "run", *arguments], output) as patched,
        ThreadPoolExecutor(len(bodies)) as clients,
    ):
        expected, actual = (
            list(clients.map(partial(choice_of, server), bodies)) for server in (unpatched, patched)
        )

    for settings, theirs, ours in zip(CERTAIN, expected, actual, strict=False):
        assert ours["message"]["content"] == theirs["message"]["content"]
        assert len(top_logprobs(ours)) == (TOKENS if "logprobs" in settings else 0)
        # Requests meet in other batches from run to run, which moves the model's last digits.
        assert top_logprobs(ours) == [pytest.approx(x, abs=1e-4) for x in top_logprobs(theirs)]
    assert all(len(choice["message"]["content"].split()) == TOKENS for choice in actual)
    of_three = actual[len(CERTAIN)]
    for token, top in zip(
        of_three["message"]["content"].split(), top_logprobs(of_three), strict=True
    ):
        assert token in list(top)[:3]

    launched = set(kernels.read_text().split())
    assert {"token_stats", "top_tokens"} <= launched
    assert {"find_cutoff", "leaders_and_cutoff"} & launched  # by what else was in the batch
    assert re.search(r"calls served by our kernels: [1-9]", output.read_text())
    assert output.read_text().count(f"mlx-commit: patched {host.replace('_', '-')} ") == 1
