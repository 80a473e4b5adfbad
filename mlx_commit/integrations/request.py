"""What a command asks of a language model, whatever its family."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, get_args

from mlx_commit import CommitPolicy
from mlx_commit.decoding import GREEDY, Commit, Decoding, ModelDrafter, Sampling, Stopping, TokenIds
from mlx_commit.decoding.settings import MaxRepeats

Mode = Literal["greedy", "draft", "canvas", "blocks"]
SelfConditioning = Literal["exact", "sparse"]
MODES: tuple[Mode, ...] = get_args(Mode)


@dataclass(frozen=True)
class Request:
    """A prompt, and how to decode it. What is None is left to the model's family.

    Confidence is judged at the model's own temperature, times any `sampling.score_temperature`.
    With `fills_holes`, a masked model fills the text's own holes, and does not continue it.
    Mode draft uses the `drafter`, or else prompt lookup of up to `draft_tokens`.
    """

    text: str
    mode: Mode | None = None
    commit: Commit | None = None
    sampling: Sampling = GREEDY
    max_tokens: int | None = None
    max_repeats: MaxRepeats = Stopping.max_repeats
    width: int | None = None
    draft_tokens: int | None = None
    system_prompt: str | None = None
    chat: bool = True
    extra_stops: tuple[str, ...] = ()
    fills_holes: bool = False
    drafter: ModelDrafter | None = None

    def __post_init__(self) -> None:
        if self.mode not in (None, *MODES):
            raise ValueError(f"the mode must be greedy, draft, canvas or blocks, not {self.mode!r}")
        if self.drafter is not None and self.mode != "draft":
            raise ValueError(f"a drafter needs mode draft, not {self.mode}")
        if self.mode in ("greedy", "draft") and self.shapes_canvas:
            raise ValueError(
                f"a policy, a rule and a width need mode canvas or blocks, not {self.mode}"
            )

    @property
    def shapes_canvas(self) -> bool:
        return self.commit is not None or self.width is not None

    @property
    def has_policy(self) -> bool:
        return isinstance(self.commit, CommitPolicy)


class EncoderCounter(Protocol):
    encoder_passes: int


class Run(NamedTuple):
    """A decode that has not started, and what is needed to report on it."""

    mode: Mode
    decoding: Decoding
    continues: TokenIds = ()
    """The tokens that the output carries on from, when it is not an answer of its own."""
    has_space: bool = False
    """Whether the prompt ends in a space that the model did not see, and will write again."""
    encoder: EncoderCounter | None = None
    """For a model that reads committed tokens in passes of their own."""
    warning: str | None = None
