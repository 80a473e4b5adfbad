"""Decode a suite with a reference and with candidates."""

from collections.abc import Sequence

from .agreement import EvalReport, PromptResult
from .decoders import Decoder
from .progress import progress_bar
from .suites import Prompt


class EvalInterrupt(KeyboardInterrupt):
    """Ctrl-C during a run. `reports` holds the finished prompts, one report a candidate."""

    def __init__(self, reports: list[EvalReport]) -> None:
        super().__init__()
        self.reports = reports


def evaluate(
    prompts: Sequence[Prompt], reference: Decoder, candidate: Decoder, *, progress: bool = False
) -> EvalReport:
    """How closely `candidate` follows `reference` on each prompt.

    Ctrl-C raises `EvalInterrupt`, whose `reports` hold the finished prompts.
    """
    return evaluate_all(prompts, reference, [candidate], progress=progress)[0]


def evaluate_all(
    prompts: Sequence[Prompt],
    reference: Decoder,
    candidates: Sequence[Decoder],
    *,
    progress: bool = False,
) -> list[EvalReport]:
    """`evaluate` for several candidates, with the reference decoded once."""
    for candidate in candidates:
        _check_comparable(reference, candidate)
    for decoder in (reference, *candidates):
        decoder.check(prompts)
    finished: list[list[PromptResult]] = []

    def reports() -> list[EvalReport]:
        return [EvalReport(results, len(prompts)) for results in zip(*finished, strict=True)]

    try:
        with progress_bar(len(prompts), "prompt", progress) as bar:
            for prompt in prompts:
                expected = reference.run(prompt)
                if expected.error:
                    raise ValueError(f"The reference fails on prompt {prompt.id}: {expected.error}")
                finished.append([PromptResult(prompt, expected, c.run(prompt)) for c in candidates])
                bar.update()
    except KeyboardInterrupt as interrupt:
        if finished:
            raise EvalInterrupt(reports()) from interrupt
        raise
    return reports()


def _check_comparable(reference: Decoder, candidate: Decoder) -> None:
    ours, theirs = reference.lm, candidate.lm
    if type(ours) is not type(theirs):
        raise ValueError("The candidate must be the same kind of model as the reference.")
    if ours.tokenizer.get_vocab() != theirs.tokenizer.get_vocab():
        raise ValueError(
            "The candidate's vocabulary differs from the reference's, so their tokens cannot be "
            "compared. Use a checkpoint with the same tokenizer."
        )
