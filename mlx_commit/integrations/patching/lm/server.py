"""What mlx-lm's server leaves out of a request: its `response_format`, and the token that it drew.

A request passes from its handler's thread to the generating one, and by pickle to the other ranks.
Its `_Notes` travel with it, as an attribute.
"""

import json
import logging
import math
import re
import sys
from dataclasses import dataclass
from typing import Any

from mlx_commit.integrations.patching import swaps
from mlx_commit.integrations.patching.fingerprint import expressions
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.lm.constraint import Constraint
from mlx_commit.integrations.patching.lm.response_format import constraint_for, grammar_of
from mlx_commit.integrations.patching.lm.serving import Served, serving

_GENERATOR, _HANDLER = "mlx_lm.server:ResponseGenerator", "mlx_lm.server:APIHandler"
_BATCH, _ALONE = f"{_GENERATOR}._generate", f"{_GENERATOR}._serve_single"
_COMPLETION = f"{_HANDLER}.handle_completion"
_NOTES = "mlx_commit_notes"
# Past these, the host's sampler can overflow in half precision, and draw a token that is masked.
_COLDEST, _HOTTEST, _LEAST_TOP_P = 1e-3, 1e4, 1e-9

_log = logging.getLogger(__name__)


class _RefusedError(Exception):
    """The request's model cannot follow its grammar."""


@dataclass
class _Notes:
    grammar: str | None = None
    # The generating thread adds these, once it has the request's model.
    tokenizer: Any = None
    constraint: Constraint | None = None
    is_alone: bool = False


def _notes_on(carrier: object) -> _Notes:
    notes: _Notes = vars(carrier).setdefault(_NOTES, _Notes())
    return notes


def handle_completion(original: Function, /, self: Any, request: Any, stop_words: Any) -> Any:
    notes = vars(request)[_NOTES] = _notes_on(self)
    try:
        notes.grammar = grammar_of(self.body.get("response_format"))
    except ValueError as error:
        return _refuse(self, error)
    if notes.grammar:
        is_sampled = self.temperature >= _COLDEST and not 0 < self.top_p < _LEAST_TOP_P
        self.temperature = min(self.temperature, _HOTTEST) if is_sampled else 0.0
    self.logprobs |= self.top_logprobs > 0  # Or the host drops those of the drawn tokens.
    try:
        return original(self, request, stop_words)
    except _RefusedError as error:
        return _refuse(self, error)


def _refuse(handler: Any, cause: Exception) -> None:
    """In OpenAI's form, since its client shows the message of no other."""
    message = f"response_format cannot be served: {cause}"
    error = {"message": message, "type": "invalid_request_error", "param": "response_format"}
    handler._set_completion_headers(400)
    handler.end_headers()
    handler.wfile.write(json.dumps({"error": error}).encode())


def set_completion_headers(_: Function, /, self: Any, status_code: int = 200) -> Any:
    """The host would answer 404, as it does to any error of the generating thread."""
    if isinstance(error := sys.exception(), _RefusedError) and status_code != 400:
        raise error
    return NotImplemented


def serve_single(original: Function, /, self: Any, request: Any, stream: Any) -> Any:
    _, completion, args = request
    end_ids = frozenset(self.model_provider.tokenizer.eos_token_ids)
    _notes_on(completion).is_alone = True
    before = serving.set(Served(is_seeded=args.seed is not None, end_ids=end_ids))
    try:
        return original(self, request, stream)
    finally:
        serving.reset(before)


def tokenize(original: Function, /, self: Any, tokenizer: Any, request: Any, args: Any) -> Any:
    """The last step at which an error goes to its own request alone, before anything is sent."""
    prompt, _, _, state, *_ = tokenized = original(self, tokenizer, request, args)
    notes = vars(args)[_NOTES] = _notes_on(request)
    notes.tokenizer = tokenizer
    if notes.is_alone:
        serving.set(serving.get()._replace(prompt=tuple(prompt)))
    if notes.grammar:
        try:
            notes.constraint = constraint_for(
                notes.grammar, tokenizer, prompt, state, bool(request.tools)
            )
        except ValueError as error:
            raise _RefusedError(error) from None
    return tokenized


def make_logits_processors(original: Function, /, args: Any) -> Any:
    constraint = _notes_on(args).constraint
    return [*original(args), constraint] if constraint else NotImplemented


def generate_response(original: Function, /, self: Any, *args: Any, **kwargs: Any) -> Any:
    response, notes = original(self, *args, **kwargs), _notes_on(self)
    choice = response["choices"][0]
    if notes.tokenizer is not None and kwargs.get("top_tokens"):
        ids, reports = kwargs["tokens"], choice["logprobs"]["content"]
        drawn = ids, notes.tokenizer.convert_ids_to_tokens(ids), kwargs["token_logprobs"]
        for report, id_, text, logprob in zip(reports, *drawn, strict=True):
            report.update(id=id_, token=text, logprob=logprob)
            # A grammar rules tokens out, and JSON has no number for their log-probability.
            report["top_logprobs"] = [
                x for x in report["top_logprobs"] if not notes.grammar or x["logprob"] > -math.inf
            ]
    if choice["finish_reason"] == "stop" and notes.constraint and notes.constraint.parser.problem:
        _log.warning("a request ends early, since its grammar cannot go on")
        choice["finish_reason"] = "length"  # Clients take "stop" for a whole answer.
    return response


def _hook(
    path: str, replacement: Function, gain: str, relies_on: dict[str, str], *needs: Hook
) -> Hook:
    """``relies_on`` has a pattern for a call in each of the host's functions that it names."""

    def check() -> str | None:
        """Read, and not run: a trial would start threads, and talk to the other ranks."""
        for caller, pattern in relies_on.items():
            if not any(re.match(pattern, x) for x in expressions(swaps.hosts_own(caller))):
                return f"is no longer used as it was by {caller.replace(':', '.')}"
        return None

    return Hook(
        path,
        replacement,
        check=check,
        needs=needs,
        wraps=True,
        optional=True,
        gain=gain,
        counted=False,
        needs_kernels=False,
    )


_TOKENIZE = _hook(
    f"{_GENERATOR}._tokenize",
    tokenize,
    "response_format, and the drawn token in top logprobs",
    dict.fromkeys((_BATCH, _ALONE), r"self\._tokenize\(\w+, request, args\)"),
)
_PROCESSORS = _hook(
    "mlx_lm.server:_make_logits_processors",
    make_logits_processors,
    "response_format",
    dict.fromkeys((_BATCH, _ALONE), r"_make_logits_processors\(args\)"),
)
_STATUS = _hook(
    f"{_HANDLER}._set_completion_headers",
    set_completion_headers,
    "a 400 for a response_format that cannot be served",
    {_COMPLETION: r"self\._set_completion_headers\(4"},
)
_HANDLE = _hook(
    _COMPLETION,
    handle_completion,
    "response_format",
    {_COMPLETION: r"self\.response_generator\.generate\(request, args"},
    _TOKENIZE,
    _PROCESSORS,
    _STATUS,
)
HOOKS = (
    *_HANDLE.needed,
    _HANDLE,
    _hook(
        f"{_HANDLER}.generate_response",
        generate_response,
        "the drawn token in top logprobs",
        {
            _COMPLETION: r"self\.generate_response\(.* token_logprobs=.* top_tokens=.* tokens=",
            f"{_HANDLER}.generate_response": r"dict\(\w+\[0\], top_logprobs=",
        },
        _HANDLE,
    ),
    _hook(
        _ALONE,
        serve_single,
        "drafts from a cached prompt, and a seed's exact repeats in half precision",
        {_BATCH: r"self\._serve_single\(\(\w+, request, args\)"},
        _TOKENIZE,
    ),
)
