"""The parts of the hosts that can be patched, each with its hooks."""

from typing import NamedTuple

from mlx_commit.integrations.patching import ranks
from mlx_commit.integrations.patching.hook import Hook
from mlx_commit.integrations.patching.lm import batches, single
from mlx_commit.integrations.patching.lm import sampling as lm_sampling
from mlx_commit.integrations.patching.lm import server as lm_server
from mlx_commit.integrations.patching.lm import speculation as lm_speculation
from mlx_commit.integrations.patching.lm import top_logprobs as lm_top_logprobs
from mlx_commit.integrations.patching.lm import training as lm_training
from mlx_commit.integrations.patching.vlm import (
    diffusion_gemma,
    masked_diffusion,
    self_conditioning,
    softcap,
)
from mlx_commit.integrations.patching.vlm import sampling as vlm_sampling
from mlx_commit.integrations.patching.vlm import speculation as vlm_speculation
from mlx_commit.integrations.patching.vlm import top_logprobs as vlm_top_logprobs

# The releases that the tests run against.
TESTED_VERSIONS = {"mlx_lm": "0.32.2", "mlx_vlm": "0.8.6"}
DIFFUSION_MODELS = "diffusion_gemma", "llada2_moe", "nemotron_labs_diffusion"


class Part(NamedTuple):
    """What is patched, or left alone, as a whole."""

    host: str
    title: str
    hooks: tuple[Hook, ...]


PARTS = {
    "mlx_lm": Part(
        "mlx_lm",
        "sampling and training",
        (
            *lm_sampling.HOOKS,
            batches.STEP,
            single.ENDS,
            *lm_speculation.HOOKS,
            *lm_server.HOOKS,
            *lm_top_logprobs.HOOKS,
            *lm_training.HOOKS,
            ranks.LM_HOOK,
        ),
    ),
    "mlx_vlm.sampling": Part(
        "mlx_vlm",
        "sampling",
        (*vlm_sampling.HOOKS, *vlm_speculation.HOOKS, *vlm_top_logprobs.HOOKS, ranks.VLM_HOOK),
    ),
    "diffusion_gemma": Part(
        "mlx_vlm", "DiffusionGemma", diffusion_gemma.HOOKS + self_conditioning.HOOKS
    ),
    "llada2_moe": Part("mlx_vlm", "LLaDA2", masked_diffusion.LLADA2_HOOKS),
    "nemotron_labs_diffusion": Part("mlx_vlm", "Nemotron", masked_diffusion.NEMOTRON_HOOKS),
}
DRAFTS = batches.NEXT, batches.ADMIT, single.LOOP
SPARSE_DIFFUSION_GEMMA = diffusion_gemma.HOOKS + self_conditioning.SPARSE_HOOKS + softcap.HOOKS


def parts_named(name: str) -> list[str]:
    """A host's name stands for all of its parts."""
    return [key for key, part in PARTS.items() if name in (key, part.host)]
