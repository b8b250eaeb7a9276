"""A pretend GPU, which finds device mistakes on a machine that has none. Needs only torch.

Every tensor really stays on the CPU, and those sent to "cuda" get a label on their storage. They keep their values, so
whole fits run. It sees only its own thread, and nothing of the limits of CUDA's kernels.
"""

import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _device

CARD = torch.device("cuda", 0)
_TORCH = str(Path(torch.__file__).parent)
_ANSWERS = {"device": CARD, "is_cuda": True, "is_cpu": False}
# These read a value, or make a tensor whose size depends on values.
_WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"}
_WAITING |= {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount", "coalesce"}
# The other operand of these may be anywhere.
_ACROSS = {"copy_", "expand_as", "view_as", "reshape_as", "data", "_has_compatible_shallow_copy_type"}
# Other calls take a CPU tensor without dimensions as a plain number.
_NO_NUMBERS = {"stack", "cat", "index_add_", "scatter_", "scatter_add_", "index_select", "gather"}
# CUDA has these for floats alone.
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "mv", "dot"}


def _storage(tensor):
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return tensor.untyped_storage()


def _is_there(tensor):
    return hasattr(_storage(tensor), "is_on_card")


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return [each for part in value for each in _tensors(part)] if isinstance(value, list | tuple) else []


def _labelled(result, unless_among=()):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            if not any(_storage(tensor) is _storage(each) for each in unless_among):
                _storage(tensor).is_on_card = True
    return result


def _is_card(device):
    return torch.device(device).type == "cuda"


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_on_card = _is_card(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return CARD if self.is_on_card else torch.device("cpu")


class PretendDevice(TorchFunctionMode):
    """`faults` has the calls that a real card would refuse, and `waits` those that make the host wait for it.

    Faults are recorded and not raised, since a study goes on when one of its methods fails.
    """

    def __init__(self):
        super().__init__()
        self.faults, self.waits, self.calls = [], [], 0
        self._gradients_are_there = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        with torch._C.DisableTorchFunction():
            if name in _ANSWERS and args and isinstance(args[0], Tensor):
                return _ANSWERS[name] if _is_there(args[0]) else func(*args)
            if name in ("to", "cpu", "cuda", "type_as"):
                return self._moved(name, *args, **kwargs or {})
            if name in ("device", "_parse_to"):
                return func(*args, **kwargs or {})
            return self._called(func, name, args, dict(kwargs or {}))

    def _moved(self, name, tensor, *args, **kwargs):
        was_there = _is_there(tensor)
        goes_there, dtype = {"cpu": False, "cuda": True}.get(name, was_there), tensor.dtype
        for each in (*args, *kwargs.values()):
            if isinstance(each, Tensor):
                goes_there, dtype = _is_there(each), each.dtype
            elif isinstance(each, str | torch.device):
                goes_there = _is_card(each)
            elif isinstance(each, torch.dtype):
                dtype = each
        if goes_there != was_there:
            self._note(self.waits, name)
        result = tensor.to(dtype, copy=goes_there != was_there or kwargs.get("copy", False))
        return _labelled(result) if goes_there else result

    def _called(self, func, name, args, kwargs):
        operands = _tensors([*args, *kwargs.values()])
        here = [each for each in operands if not _is_there(each)]
        is_there = len(here) < len(operands)
        if is_there:
            self.calls += 1
            if name in ("numpy", "__array__"):
                self._note(self.faults, f"{name} of a tensor on the card")
            if here and _is_mixed(name, args, operands, here):
                self._note(self.faults, f"{name} of tensors on two devices")
            if name in _PRODUCTS and not operands[0].is_floating_point():
                self._note(self.faults, f"{name} of whole numbers")
            if _waits(name, args, kwargs, here):
                self._note(self.waits, name)
        if func in _device._device_constructors() and kwargs.get("device") is None:
            is_there = is_there and isinstance(args[0], Tensor)
            kwargs["device"] = _device.CURRENT_DEVICE
        if kwargs.get("device") is not None:
            goes_there = _is_card(kwargs["device"])
            if name in ("tensor", "as_tensor") and goes_there != is_there:
                self._note(self.waits, name)
                args = (args[0].clone() if isinstance(args[0], Tensor) else args[0], *args[1:])
            is_there, kwargs["device"] = goes_there, "cpu" if goes_there else kwargs["device"]
        if kwargs.pop("pin_memory", False) and is_there:
            self._note(self.faults, f"{name} of pinned memory on the card")
        if (random := kwargs.get("generator")) and _is_card(random.device) != is_there:
            self._note(self.faults, f"{name} with a generator of another device")
        if name == "backward" or func is torch.autograd.grad:
            self._gradients_are_there = is_there
        result = func(*args, **kwargs)
        return _labelled(result, here) if is_there else result

    def _backward(self, apply, node, *gradients):
        """torch runs a backward pass outside any mode, but the backward of a custom function needs watching too."""
        with torch._C._EnableTorchFunction(), self:
            return apply(node, *(_labelled(gradients) if self._gradients_are_there else gradients))

    @staticmethod
    def _note(notes, what):
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith((_TORCH, __file__)):
            frame = frame.f_back
        notes.append(f"{what} at {frame.f_code.co_filename}:{frame.f_lineno}")


def _is_mixed(name, args, operands, here):
    if name in ("__getitem__", "__setitem__"):
        # Indices on the CPU serve anywhere. A value is copied across into a slice, but not into indexed places.
        indices = [each for each in _tensors(args[1]) if each.dim()]
        if not _is_there(args[0]) and any(map(_is_there, indices)):
            return True
        return bool(indices) and any(
            each.dim() and _is_there(each) != _is_there(args[0]) for each in _tensors(args[2:])
        )
    if name in _ACROSS:
        return False
    is_in_place = name.endswith("_") and not name.endswith("__")
    return name in _NO_NUMBERS or any(each.dim() for each in here) or (is_in_place and not _is_there(operands[0]))


def _waits(name, args, kwargs, here):
    if name in ("__getitem__", "__setitem__"):
        indices = _tensors(args[1])
        return any(each.dim() for each in here) or any(each.dtype == torch.bool or not each.dim() for each in indices)
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[:2][-1])
        return isinstance(repeats, Tensor) and kwargs.get("output_size") is None
    return name in _WAITING or (name == "where" and len(args) == 1) or (name == "copy_" and bool(here))


@contextmanager
def pretend_device(gigabytes=16):
    """Within this, "cuda" is a device with so much memory. Leaving it fails if a real card would have."""
    device, apply = PretendDevice(), BackwardCFunction.apply
    fork_on_the_cpu = partial(torch.random.fork_rng, [])
    with ExitStack() as stack:
        for owner, name, stand_in in (
            (torch, "Generator", _Generator),
            (torch.random, "fork_rng", lambda *_, **__: fork_on_the_cpu()),
            (torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 2**30)),
            (BackwardCFunction, "apply", lambda *given: device._backward(apply, *given)),
        ):
            stack.enter_context(patch.object(owner, name, stand_in))
        yield stack.enter_context(device)
    assert not device.faults, "\n".join(["A card would refuse:", *dict.fromkeys(device.faults)])
    assert device.calls, "Nothing ran on the card."
