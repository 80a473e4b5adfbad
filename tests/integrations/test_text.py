import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from mlx_commit.integrations import detokenizer
from mlx_commit.integrations.detokenizer import TextStream, decode_text
from mlx_commit.integrations.text import TextModel
from tests.integrations import tiny_models, tokenizer_kinds


@pytest.fixture(scope="module")
def bytewise():
    return tokenizer_kinds.byte_level()


@pytest.mark.parametrize("size", [1, 2, 5])
def test_streaming_never_splits_a_character(bytewise, size):
    text = " naïve 你好 🙂🙂 , it 's done ."
    token_ids, stream = bytewise.encode(text), TextStream(bytewise)
    pieces = [stream.add(token_ids[i : i + size]) for i in range(0, len(token_ids), size)]
    assert "".join(pieces) == text
    assert stream.rest() == ""
    assert sum(map(bool, pieces)) >= 5


def test_a_character_that_is_cut_off_is_held_back(bytewise):
    stream = TextStream(bytewise)
    assert stream.add(bytewise.encode("a")) == "a"
    assert stream.add(bytewise.encode("你")[:2]) == ""
    assert stream.rest() == "\N{REPLACEMENT CHARACTER}"


def test_streaming_keeps_spaces_that_a_decoder_drops_at_the_start():
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "s": 2, "▁": 3}, "s"))
    tokenizer.decoder = decoders.Metaspace()
    stream = TextStream(PreTrainedTokenizerFast(tokenizer_object=tokenizer))
    assert "".join(stream.add([token]) for token in (0, 1, 2, 3, 3, 0)) == "one twos   one"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, (1,)),
        ({"eos_token_id": 0}, (0, 1)),
        ({"text_config": {"eos_token_id": [9, 1, 4]}}, (1, 4, 9)),
        ({"eos_token_id": 3, "text_config": {"eos_token_id": 4}}, (1, 3, 4)),
        ({"eos_token_id": None, "text_config": {"eos_token_id": 4}}, (1, 4)),
    ],
)
def test_stop_ids_come_from_the_config_and_the_tokenizer(config, expected):
    assert TextModel(None, tiny_models.tokenizer(), config).stop_token_ids == expected


def streamed(tokenizer, token_ids, size, after=()):
    stream = TextStream(tokenizer, after)
    pieces = [stream.add(token_ids[i : i + size]) for i in range(0, len(token_ids), size)]
    return [*pieces, stream.rest()]


@pytest.mark.parametrize("kind", [tokenizer_kinds.byte_level, tokenizer_kinds.byte_fallback])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_a_cut_character_spoils_no_other(kind, size):
    tokenizer = kind()
    token_ids = tokenizer.encode("한語🙂")[:8]
    assert "".join(streamed(tokenizer, token_ids, size)) == "한語\ufffd"
    assert decode_text(tokenizer, token_ids) == "한語\ufffd"


@pytest.mark.parametrize(
    "kind", [tokenizer_kinds.byte_level, tokenizer_kinds.byte_fallback, tokenizer_kinds.wordpiece]
)
def test_any_tokens_read_the_same_in_bursts_of_any_size(kind):
    tokenizer, source = kind(), random.Random(0)
    likely = tokenizer.encode("한語🙂 a (巴黎), a\r\n", add_special_tokens=False)
    for _ in range(100):
        start = source.randrange(len(likely))
        token_ids = likely[start:] + source.choices(range(len(tokenizer) + 2), k=4) + likely[:start]
        after = source.choice([(), likely])
        whole = decode_text(tokenizer, token_ids, after)
        for size in (1, 2, 5):
            assert "".join(streamed(tokenizer, token_ids, size, after)) == whole


def test_byte_fallback_reads_bytes_as_python_does():
    tokenizer, source = tokenizer_kinds.byte_fallback(), random.Random(0)
    for _ in range(100):
        raw = bytes(source.choices("한語🙂é".encode(), k=10))
        assert decode_text(tokenizer, list(raw)) == raw.decode(errors="replace")


def test_tokens_that_all_end_inside_a_character_do_not_stall():
    tokenizer = tokenizer_kinds.byte_level([("ł", "ä")])  # the last byte of 你, then its first
    pieces = streamed(tokenizer, tokenizer.encode("你" * 6), 1)
    assert "".join(pieces) == "你" * 6
    assert max(map(len, pieces)) == 1


def test_bad_bytes_do_not_stall():
    assert streamed(tokenizer_kinds.byte_fallback(), [0xFF] * 4, 1) == ["", *"\ufffd" * 4]


def test_a_crlf_is_not_split(bytewise):
    assert streamed(bytewise, bytewise.encode("a\r\nb"), 1) == ["a", "", "\r\n", "b", ""]


@pytest.mark.parametrize(
    ("kind", "prompt", "rest"),
    [
        (tokenizer_kinds.byte_level, "a", " a"),
        (tokenizer_kinds.byte_fallback, "a", " a"),
        (tokenizer_kinds.byte_fallback, "한", "語 a"),
        (tokenizer_kinds.wordpiece, "a", " (parisian), a"),
        (tokenizer_kinds.wordpiece, "a (", "paris)"),
        (tokenizer_kinds.wordpiece, "paris", "ian"),
        (tokenizer_kinds.wordpiece, "巴", "黎"),
    ],
)
def test_text_joins_its_prompt(kind, prompt, rest):
    tokenizer = kind()
    after, whole = (tokenizer.encode(t, add_special_tokens=False) for t in (prompt, prompt + rest))
    assert "".join(streamed(tokenizer, whole[len(after) :], 1, after)) == rest


@pytest.mark.parametrize(("name", "expected"), [("2", 2), ("▁a", 259), (" a", 259), ("</s>", 260)])
def test_a_token_is_named_by_id_entry_or_text(name, expected):
    assert TextModel(None, tokenizer_kinds.byte_fallback(), {}).token_id(name) == expected


def test_a_huge_prompt_is_refused_without_its_tokenizer():
    with pytest.raises(
        ValueError, match="50,000,000 characters and the model's context holds 8192"
    ):
        TextModel(None, None, {"max_position_embeddings": 8192}).encode("a" * 50_000_000)


@pytest.mark.parametrize("kind", [tokenizer_kinds.byte_level, tokenizer_kinds.byte_fallback])
@pytest.mark.parametrize("character", ["\r", "\N{REPLACEMENT CHARACTER}"])
def test_a_run_of_held_characters_streams_in_linear_time(monkeypatch, kind, character):
    tokenizer, lengths, decode = kind(), [], detokenizer._decode
    monkeypatch.setattr(
        detokenizer, "_decode", lambda *given: lengths.append(len(given[1])) or decode(*given)
    )
    text, stream = f"a{character * 150}\n你{character * 40}🙂", TextStream(tokenizer)
    pieces = [stream.add([token]) for token in tokenizer.encode(text)]
    assert "".join(pieces) == text
    assert max(lengths) < 64
