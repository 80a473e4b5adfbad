"""A long-lived process that runs kernels. See runtime/worker.cpp for the other end."""

import atexit
import contextlib
import os
import re
import signal
import struct
import subprocess
import tempfile
import threading

from tests.metal_sim.buffers import Role
from tests.metal_sim.errors import KernelError

_ASAN_OPTIONS = "detect_leaks=0:redzone=512:quarantine_size_mb=16:allow_addr2line=1"
_SANITIZER_FINDING = re.compile(
    r".*runtime error: .*|(?:READ|WRITE) of size \d+|SUMMARY: AddressSanitizer.*|#\d+ .*kernel:\d+"
)


class Worker:
    """Runs the launches of one mode, one at a time. A faulty kernel ends the process."""

    def __init__(self, mode, folder=None):
        self._mode = mode
        self._folder = folder
        self._lock = threading.Lock()
        self._process = None
        self._cleanup = contextlib.ExitStack()
        atexit.register(self.stop)

    def run(self, library, grid, threadgroup, buffers):
        """Launch a built kernel on named buffers, and return the bytes of its outputs."""
        with self._lock:
            if self._process is None:
                self._start()
            try:
                self._send(library, grid, threadgroup, buffers)
                if not self._process.stdout.read(1):
                    raise KernelError(self._diagnosis())
                outputs = [buffer for buffer in buffers.values() if buffer.role != Role.INPUT]
                return [self._process.stdout.read(buffer.size) for buffer in outputs]
            except BaseException:
                self.stop()
                raise

    def _start(self):
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = subprocess.Popen(
            [self._mode.build_worker()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=self._folder,
            env={**os.environ, "ASAN_OPTIONS": _ASAN_OPTIONS},
        )
        self._cleanup.enter_context(self._process)
        self._cleanup.callback(self._process.kill)

    def stop(self):
        self._process = None
        with contextlib.suppress(BrokenPipeError):
            self._cleanup.close()

    def _send(self, library, grid, threadgroup, buffers):
        mode = self._mode
        message = [
            _string(str(library)),
            _words(*grid, *threadgroup, mode.reversed, mode.poison),
            _words(mode.detects_races, len(buffers)),
        ]
        for name, buffer in buffers.items():
            header = _words(buffer.role, buffer.padding, buffer.origin, buffer.size)
            message += [_string(name), header, buffer.contents]
        # If the process has gone, its log says why.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.writelines(message)
            self._process.stdin.flush()

    def _diagnosis(self):
        status = self._process.wait()
        self._log.seek(0)
        log = self._log.read()
        if status < 0:
            log += f"crashed: {signal.strsignal(-status)}"
        return "\n".join(_SANITIZER_FINDING.findall(log)) or log


def _words(*values):
    return struct.pack(f"{len(values)}Q", *values)


def _string(text):
    encoded = os.fsencode(text)
    return _words(len(encoded)) + encoded
