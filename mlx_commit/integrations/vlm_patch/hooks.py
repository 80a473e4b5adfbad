"""Which of mlx-vlm's functions are replaced, and the code that they were checked against."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mlx_commit.integrations.vlm_patch import diffusion_gemma as gemma
from mlx_commit.integrations.vlm_patch import masked_diffusion as masked

CHECKED_VERSION = "0.8.6"


class Hook(NamedTuple):
    """One function of the host.

    Without a replacement it is only checked, because another replacement stands in for it or
    relies on it. With ``wraps``, the replacement gets the host's function as its first argument.
    """

    path: str  # As `pkgutil.resolve_name` reads it.
    fingerprint: str
    replacement: Callable[..., Any] | None = None
    wraps: bool = False

    @property
    def name(self) -> str:
        return self.path.replace(":", ".")


_LOOP = "mlx_vlm.generate.diffusion:"
_DECODER = "mlx_vlm.models.diffusion_gemma.language:DecoderModel."
_LLADA2 = "mlx_vlm.models.llada2_moe.language:LanguageModel."
_NEMOTRON_MODULE = "mlx_vlm.models.nemotron_labs_diffusion.language:"
_NEMOTRON = _NEMOTRON_MODULE + "LanguageModel."
_SAMPLE = "_sample_with_temperature_topk_topp"

# By `model_type`.
HOOKS: dict[str, tuple[Hook, ...]] = {
    "diffusion_gemma": (
        Hook(
            _LOOP + "stream_diffusion_generate",
            "1e306b2905c0097f",
            gemma.stream_generate,
            wraps=True,
        ),
        Hook(_LOOP + "_diffusion_sample_canvas", "9f3531caaa29fa07", gemma.sample_canvas),
        Hook(_LOOP + "_diffusion_token_probability", "838aa78f636d9851", gemma.token_probability),
        Hook(_LOOP + "_diffusion_token_entropy", "6827ff3e0991a435", gemma.token_entropy),
        Hook(
            _LOOP + "_diffusion_confidence_transfer_mask",
            "b33c912408bf78ab",
            gemma.confidence_transfer_mask,
        ),
        Hook(
            _LOOP + "_diffusion_entropy_transfer_mask",
            "45c64c13e19c9c93",
            gemma.entropy_transfer_mask,
        ),
        Hook(_LOOP + "_diffusion_stable_and_confident", "48c6659e333603bb"),
        Hook(_DECODER + "diffusion_self_conditioning", "e66c1754d1d4a2bc", gemma.self_conditioning),
        Hook(_DECODER + "_embed_canvas", "6e3d03a8736e071c", gemma.embed_canvas, wraps=True),
    ),
    "llada2_moe": (
        Hook(_LLADA2 + _SAMPLE, "505b5838e17f3042", masked.llada2_sample),
        Hook(_LLADA2 + "_top_k_logits", "5eb060b68b18056f"),
        Hook(_LLADA2 + "_top_p_logits", "21ee0386fe208da1"),
    ),
    "nemotron_labs_diffusion": (
        Hook(_NEMOTRON + _SAMPLE, "43d9df6454fc0002", masked.nemotron_sample),
        Hook(_NEMOTRON + "_sample_tokens", "57cb73930ba1bdd3", masked.nemotron_sample_tokens),
        Hook(
            _NEMOTRON_MODULE + "_chunked_greedy_score_weight",
            "bd4e2a2dfbd971b1",
            masked.nemotron_score_in_chunks,
        ),
        Hook(_NEMOTRON + "_top_k_logits", "8d3f42d202a9c338"),
        Hook(_NEMOTRON + "_top_p_logits", "c5bb21f0ef284a5f"),
    ),
}
