import argparse
import sys

import pytest

from mlx_commit import CommitPolicy, EntropyBound, Threshold, TopK
from mlx_commit.cli import options
from mlx_commit.decoding import Sampling


def parse(*arguments):
    parser = argparse.ArgumentParser()
    options.add_commit_arguments(parser)
    options.add_sampling_arguments(parser)
    options.add_repetition_arguments(parser)
    return parser.parse_args([str(argument) for argument in arguments])


def test_flags_override_a_policy_file(tmp_path):
    path = tmp_path / "policy.json"
    CommitPolicy(failure_budget=0.5, entropy_weight=0.25).save(path)
    args = parse("--policy", path, "--entropy-weight", 0, "--max-ponder-steps", 3)
    expected = CommitPolicy(failure_budget=0.5, entropy_weight=0, max_ponder_steps=3)
    assert options.commit_from(args) == expected


@pytest.mark.parametrize(
    ("arguments", "commit"),
    [
        ((), None),
        (("--rule", "threshold"), Threshold()),
        (("--rule", "entropy-bound:0.5"), EntropyBound(0.5)),
        (("--rule", "top-k-margin:3"), TopK(3, by="margin")),
    ],
)
def test_rules(arguments, commit):
    assert options.commit_from(parse(*arguments)) == commit


def test_sampling_flags():
    assert options.sampling_from(parse()) == Sampling()
    flags = "--temp 0.5 --top-p 0.9 --top-k 40 --min-p 0.1 --seed 7 --repetition-penalty 1.2"
    args = parse(*flags.split(), "--repetition-context-size", 20)
    assert options.sampling_from(args) == Sampling(
        0.5, 40, 0.9, 0.1, repetition_penalty=1.2, repetition_window=20, seed=7
    )
    assert options.sampling_from(parse("--top-p", 0, "--repetition-penalty", 0)) == Sampling()


def test_the_loop_guard_flag():
    assert parse().max_repeats is None
    assert [parse("--max-repeats", n).max_repeats for n in (0, 5, "auto")] == [None, 5, "auto"]


def test_standard_input_reads_like_a_clean_file(tmp_path, monkeypatch):
    def read(content):
        (tmp_path / "input").write_bytes(content)
        with (tmp_path / "input").open() as stream:
            monkeypatch.setattr(sys, "stdin", stream)
            return options.read_text("-")

    assert read(b"\xef\xbb\xbfcaf\xc3\xa9\r\n\r\nb\r\n") == "café\n\nb"
    with pytest.raises(ValueError, match="not valid UTF-8"):
        read(b"caf\xe9")
    with pytest.raises(ValueError, match="more than 16,000,000 characters"):
        read(b"a" * 17_000_000)
