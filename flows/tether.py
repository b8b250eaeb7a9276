"""`python tether.py PROGRAM ARGUMENTS` runs a server that ends when its standard input is closed.

The program is a module's name or a script's path.
Its parent holds the other end of that pipe, so the server goes with it however it ends, `kill -9` included.
"""

import gc
import os
import runpy
import sys
import threading
from contextlib import suppress

import psutil


def _end_with_the_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    # The imports make a million objects, which the collector would go through again and again.
    gc.set_threshold(100_000)
    del sys.argv[0]
    program = sys.argv[0]
    if program.endswith(".py"):
        runpy.run_path(program, run_name="__main__")
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
