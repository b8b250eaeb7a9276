"""Finding the tensors that only the garbage collector would free."""

import gc
from collections import Counter
from contextlib import contextmanager

from torch import Tensor


@contextmanager
def no_tensor_left_in_a_cycle():
    """Fail if the block leaves a tensor that only a reference cycle keeps alive.

    The collector runs seldom and does not know a tensor's size, so such tensors pile up. Objects that are older than
    the block are frozen, which spares the collector a walk through every import.
    """
    gc.disable()
    gc.freeze()
    try:
        yield
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        tensors = sum(issubclass(type(garbage), Tensor) for garbage in gc.garbage)
        kinds = Counter(type(garbage).__name__ for garbage in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
        gc.enable()
    assert tensors == 0, f"{tensors} tensors were left among {kinds.most_common(12)}"
