"""Ending within seconds of Ctrl-C or SIGTERM, whatever the process is doing."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_GRACE_SECONDS = 6
_SIGNALS = signal.SIGINT, signal.SIGTERM


@contextmanager
def stopping_promptly(last_words: Callable[[], int]) -> Iterator[None]:
    """Either signal raises `KeyboardInterrupt`. If the process outlasts the grace, it is ended with its children.

    Python runs no handler during a long call into torch or polars, and libraries wait for their queues on the way out.
    The wake-up socket hears of a signal at once. `last_words` gives the exit status.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_watch, args=(reader, last_words), daemon=True).start()
    heard: list[int] = []

    def interrupt(number: int, _: object) -> None:
        heard.append(number)
        raise KeyboardInterrupt

    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    wakeup = signal.set_wakeup_fd(writer.fileno())
    try:
        for number, handler in handlers.items():
            # A shell starts a background job deaf to Ctrl-C, and it should stay so.
            if handler != signal.SIG_IGN:
                signal.signal(number, interrupt)
        yield
    except Exception as error:
        # An import or a class that is interrupted half-way raises an error of its own.
        if heard:
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.set_wakeup_fd(wakeup)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        writer.close()
        # If an interrupt passed through `exec`, as while a dataclass is made, CPython takes it for unhandled and ends
        # by SIGINT whatever status it is given. The next `exec` makes it forget.
        exec("")


def _watch(reader: socket.socket, last_words: Callable[[], int]) -> None:
    with reader:
        if not any(number[0] in _SIGNALS for number in iter(lambda: reader.recv(1), b"")):
            return
        # The socket stays open, or a second signal would fail to write to it.
        time.sleep(_GRACE_SECONDS)
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(last_words())
