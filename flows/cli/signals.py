"""Ending within seconds of Ctrl-C or SIGTERM, whatever the process is doing."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_GRACE_SECONDS = 6


@contextmanager
def stopping_promptly(last_words: Callable[[], int]) -> Iterator[None]:
    """Either signal raises `KeyboardInterrupt`. If the process outlasts the grace, it is ended with its children.

    Python runs no handler during a long call into torch or polars, and libraries wait for their queues on the way out.
    The wake-up socket hears of a signal at once. `last_words` gives the exit status.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_watch, args=(reader, last_words), daemon=True).start()
    handler, wakeup = signal.signal(signal.SIGTERM, signal.default_int_handler), signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGTERM, handler)
        writer.close()


def _watch(reader: socket.socket, last_words: Callable[[], int]) -> None:
    with reader:
        if not any(number[0] in (signal.SIGINT, signal.SIGTERM) for number in iter(lambda: reader.recv(1), b"")):
            return
        # The socket stays open, or a second signal would fail to write to it.
        time.sleep(_GRACE_SECONDS)
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(last_words())
