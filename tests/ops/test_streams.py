import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx

from mlx_commit.backends.streams import on_stream


def test_two_threads_never_switch_the_default_device_at_once():
    entered = threading.Event()

    def switch():
        with on_stream(mx.cpu):
            entered.set()

    with ThreadPoolExecutor(1) as pool:
        with on_stream(mx.cpu):
            other = pool.submit(switch)
            assert not entered.wait(0.1)
        other.result()
    assert entered.is_set()
