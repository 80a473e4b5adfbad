"""A host's server in a process of its own, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import openai

LOOPBACK, PATIENCE = "127.0.0.1", 180
ROOT = Path(__file__).parents[3]
PATCHED = "mlx_commit", "run"


class Server:
    def __init__(self, process, port, output):
        self._process, self._port, self._output = process, port, output

    @property
    def log(self):
        return self._output.read_text()

    @cached_property
    def client(self):
        """Waits until the server listens."""
        deadline = time.monotonic() + PATIENCE
        while True:
            assert self._process.poll() is None and time.monotonic() < deadline, self.log
            with suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, self._port)):
                break
            time.sleep(0.1)
        return openai.OpenAI(
            base_url=f"http://{LOOPBACK}:{self._port}/v1",
            api_key="none",
            timeout=PATIENCE,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # No proxy.
        )

    def ask(self, text, stream=False, model="default_model", messages=(), **settings):
        """The settings go into the body as they are, since many are the host's own."""
        messages = [*messages, {"role": "user", "content": text}]
        return self.client.chat.completions.create(
            model=model, messages=messages, stream=stream, extra_body=settings
        )

    def stop(self, how=signal.SIGINT):
        self._process.send_signal(how)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._process.kill()
        self._process.wait()


@contextmanager
def serving(command, output, **variables):
    """`command` is what follows `python -m`, and `output` is the file for its log."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *command, "--host", LOOPBACK, "--port", str(port)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TOP_LOGPROBS_K": "4"} | variables
    # A shell's background job ignores SIGINT, and the server would inherit that and never stop.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    with output.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, cwd=ROOT)
    signal.signal(signal.SIGINT, inherited)
    server = Server(process, port, output)
    try:
        yield server
    finally:
        server.stop()
