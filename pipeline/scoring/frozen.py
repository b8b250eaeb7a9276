"""Trees of dataclasses whose leaves are tensors, stored as JSON and safetensors. No pickle."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

# Format 2 adds classes, and fields with defaults, so format 1 loads as it is.
FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False)
class Frozen:
    """Subclass names and field names are the stored format: renaming one needs a migration in `load`."""

    kinds: ClassVar[dict[str, type["Frozen"]]] = {}

    def __init_subclass__(cls) -> None:
        # A class from elsewhere could be saved, but not loaded by a model that ships this package alone.
        if cls.__module__.rpartition(".")[0] == __package__:
            Frozen.kinds[cls.__name__] = cls

    def to(self, device: torch.device | str) -> Self:
        def move(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(move, value))
            return value.to(device) if isinstance(value, Tensor | Frozen) else value

        return type(self)(**{field.name: move(getattr(self, field.name)) for field in fields(self)})

    def is_finite(self) -> bool:
        finite: list[bool] = []
        _encode(
            self, lambda array: finite.append(not array.numel() or bool(torch.stack(array.aminmax()).isfinite().all()))
        )
        return all(finite)

    def save(self, folder: Path, name: str) -> None:
        """Write `<name>.json` and `<name>.safetensors`."""
        arrays: dict[str, Tensor] = {}
        names: dict[int, str] = {}
        storages: set[int] = set()

        def keep(array: Tensor) -> str:
            if id(array) not in names:
                names[id(array)] = str(len(names))
                plain = array.detach().cpu().contiguous()
                # safetensors refuses two arrays that share memory.
                storage = plain.untyped_storage().data_ptr()
                arrays[names[id(array)]] = plain.clone() if storage in storages else plain
                storages.add(storage)
            return names[id(array)]

        tree = _encode(self, keep)
        save_arrays(arrays, folder / f"{name}.safetensors")
        (folder / f"{name}.json").write_text(json.dumps({"format": FORMAT_VERSION, "tree": tree}), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path, name: str, device: torch.device | str = "cpu") -> Self:
        stored = json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))
        if stored["format"] > FORMAT_VERSION:
            raise ValueError(f"{folder} has model format {stored['format']}, which needs a newer recause")
        with torch.device(device):
            return _decode(stored["tree"], load_file(folder / f"{name}.safetensors", device=str(device)))


def save_arrays(arrays: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file, reporting a full disk as the `OSError` that it is."""
    try:
        save_file(arrays, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _encode(value: Any, keep: Callable[[Tensor], object]) -> Any:
    if isinstance(value, Tensor):
        return {"array": keep(value)}
    if isinstance(value, tuple):
        return [_encode(element, keep) for element in value]
    if isinstance(value, Frozen):
        kind = type(value).__name__
        if Frozen.kinds.get(kind) is not type(value):
            raise TypeError(f"{kind} is not one of the built-in scoring rules, so a registered model could not load it")
        return {"kind": kind, **{field.name: _encode(getattr(value, field.name), keep) for field in fields(value)}}
    return value


def _decode(node: Any, arrays: dict[str, Tensor]) -> Any:
    if isinstance(node, list):
        return tuple(_decode(element, arrays) for element in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    return Frozen.kinds[node["kind"]](**{key: _decode(value, arrays) for key, value in node.items() if key != "kind"})
