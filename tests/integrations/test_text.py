import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlx_commit.integrations.text import TextModel, TextStream
from tests.integrations import tiny_models


@pytest.fixture(scope="module")
def bytewise():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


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
    ],
)
def test_stop_ids_come_from_the_config_and_the_tokenizer(config, expected):
    assert TextModel(None, tiny_models.tokenizer(), config).stop_token_ids == expected
