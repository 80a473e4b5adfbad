"""`python -m tests.integrations.patching.serve LOG ARGS...` is `mlx-commit ARGS...`, watched.

It appends to LOG the name of each fused kernel that is launched off the main thread. The hosts
generate on a thread of their own, and the patch runs its trials on the main one.
"""

import sys
import threading
from pathlib import Path

from mlx_commit.backends.choice import BACKENDS
from mlx_commit.cli.main import main


def watch(backend, log):
    launch = backend.launch

    def watched(kernel, *arguments):
        results = launch(kernel, *arguments)
        if results is not None and threading.current_thread() is not threading.main_thread():
            print(kernel.name, file=log, flush=True)
        return results

    backend.launch = watched


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a") as log:
        for backend in BACKENDS.values():
            watch(backend, log)
        sys.exit(main(sys.argv[2:]))
