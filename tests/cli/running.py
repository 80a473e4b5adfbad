"""Run the command in this process."""

import json
from typing import NamedTuple

from mlx_commit.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def error(self):
        """The message of a failure, which must be one line and the only output."""
        assert self.status != 0
        assert (self.out, self.err.count("\n")) == ("", 1)
        return self.err


def run(capsys, *arguments):
    capsys.readouterr()
    try:
        status = main([str(argument) for argument in arguments])
    except SystemExit as exit:
        status = exit.code
    return Outcome(status, *capsys.readouterr())
