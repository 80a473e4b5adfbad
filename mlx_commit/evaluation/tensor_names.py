"""What a tensor's name says about it."""

import re
from typing import Literal

TensorKind = Literal["embedding", "head", "attention", "norm", "mlp", "other"]

_LAYER = re.compile(r"(?P<stack>(?:.*?\.)??(?:layers?|blocks?|h))\.(?P<index>\d+)\.(?P<rest>.*)")
_NORM = re.compile(r"norm|(^|[._])ln(\d|[._]|$)")
_ATTENTION = re.compile(r"attn|attention")
_MLP = re.compile(
    r"mlp|ffn|feed_?forward|densereludense|moe|expert|intermediate|(^|\.)(fc\d|output\.dense)"
)
_EMBEDDING = re.compile(r"embed|(^|\.)(wte|wpe|shared)\.")
_HEAD = re.compile(r"(^|\.)(lm_head|head|embed_out|proj_out|predictions|vocab_projector)\.")
_BARE_HEAD = re.compile(r"(output|decoder)\.(weight|bias)")
_WRAPPERS = re.compile(r"^((model|transformer|language_model|bert|roberta)\.)+")
_BERT_HEAD = re.compile(r"^(cls\.predictions\.transform|lm_head)\.dense$")
_EXPERT = re.compile(r"experts\.\d+\.(\w+)$")
_EXPERT_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_STACKED = re.compile(
    r"(?P<block>.*?)\.(?:experts\.switch_glu|switch_mlp|experts)"
    r"\.(?P<projection>(?:gate_up|gate|up|down)_proj)"
)


def layer_of(name: str) -> tuple[str, int] | None:
    """The stack of layers that holds a tensor, such as `encoder.block`, and its index there."""
    match = _LAYER.fullmatch(name)
    return (match["stack"], int(match["index"])) if match else None


def kind_of(name: str) -> TensorKind:
    """The part of a transformer that a tensor belongs to."""
    layer = _LAYER.fullmatch(name)
    words = (layer["rest"] if layer else name).lower()
    # Norms come first, as they are often named after the block that they feed.
    if _NORM.search(words):
        return "norm"
    if not layer and (_HEAD.search(words) or _BARE_HEAD.fullmatch(words)):
        return "head"
    if not layer and _EMBEDDING.search(words):
        return "embedding"
    if _ATTENTION.search(words):
        return "attention"
    return "mlp" if _MLP.search(words) else "other"


def is_router(name: str) -> bool:
    """Whether a tensor picks experts. Some hosts hold it in a layer that cannot be quantised."""
    return re.search(r"(\.gate|router.*)\.weight$", name) is not None


def module_key(name: str) -> str:
    """One name for a checkpoint's weight and for the module that it is loaded into.

    Loading adds or drops outer prefixes, and stacks a layer's experts into one module.
    """
    path = _BERT_HEAD.sub("head.dense", _WRAPPERS.sub("", name.removesuffix(".weight")))
    return _EXPERT.sub(lambda m: f"switch_mlp.{_EXPERT_PROJECTIONS.get(m[1], m[1])}", path)


def stored_keys(path: str) -> list[str]:
    """The keys under which a loaded module's weight may have been stored, the likeliest first.

    A checkpoint may fuse the gate and up projections of all experts, which loading splits.
    """
    key = module_key(path)
    if not (match := _STACKED.fullmatch(key)):
        return [key]
    block, projection = match.groups()
    is_down = projection == "down_proj"
    fused = "experts.down_proj" if is_down else "experts.gate_up_proj"
    granite = "output_linear" if is_down else "input_linear"
    return [key, *(f"{block}.{name}" for name in (fused, granite, f"switch_mlp.{projection}"))]


def is_expert_stack(name: str) -> bool:
    """Whether a tensor of three axes holds one matrix for each expert, and is no convolution."""
    key = module_key(name)
    if "switch_mlp" in key and name.endswith(".weight"):
        return True
    return key.endswith((".input_linear", ".output_linear")) or bool(_STACKED.fullmatch(key))
