import json
import os
import resource
import signal
import tracemalloc

import mlx.core as mx
import pytest
from matplotlib.figure import Figure

from mlx_commit import CommitPolicy
from mlx_commit.cli.trace import write_trace
from mlx_commit.decoding import Stopping, decode_tokens
from mlx_commit.evaluation import PrecisionPlan, load_suite
from mlx_commit.files import write_figure, write_file


def save_trace(path):
    decoding = decode_tokens(lambda token_ids, count: mx.eye(count, 4), [1], Stopping(2))
    write_trace(path, decoding.finish().result, str)


def save_figure(path):
    write_figure(path, Figure())


@pytest.mark.parametrize(
    "save", [CommitPolicy().save, PrecisionPlan({"a": 4}, 9).save, save_trace, save_figure]
)
def test_a_full_disk_leaves_the_earlier_file(tmp_path, save):
    path = tmp_path / "file.svg"
    save(path)
    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"file\.svg"):
            save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (earlier, [path])


def test_a_link_and_permissions_survive(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o600)
    link.symlink_to(file)
    write_file(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o600,
    )


def test_a_pipe_is_written_to():
    reader, writer = os.pipe()
    write_file(f"/dev/fd/{writer}", b"text")
    assert os.read(reader, 9) == b"text"
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"version": 1, "version": 1}', "given twice"),
        ('{"version": true}', "version is True"),
        ("{}", "no version"),
        ('{"version": 1, "other": 1}', "unknown key 'other'"),
        ("[" * 100_000, "recursion|Stack overflow"),
    ],
    ids=lambda value: value[:16],
)
def test_policies_and_plans_refuse_the_same_faults(tmp_path, content, complaint):
    (tmp_path / "file").write_text(content)
    for load in (CommitPolicy.load, PrecisionPlan.load):
        with pytest.raises(ValueError, match=complaint):
            load(tmp_path / "file")


def test_a_plan_reads_in_any_encoding_of_json(tmp_path):
    plan = PrecisionPlan({"a": 4}, 9)
    (tmp_path / "plan").write_text(json.dumps(plan.to_dict()), "utf-16")
    assert PrecisionPlan.load(tmp_path / "plan") == plan


@pytest.mark.parametrize("load", [CommitPolicy.load, PrecisionPlan.load, load_suite])
def test_a_huge_file_is_refused_unread(tmp_path, load):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(600_000_000)
    tracemalloc.start()
    with pytest.raises(ValueError, match="weights: it is larger than the limit"):
        load(tmp_path / "weights")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20
