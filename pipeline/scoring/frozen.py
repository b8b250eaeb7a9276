"""Trees of dataclasses whose leaves are tensors, stored as JSON and safetensors. No pickle."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self, dataclass_transform

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

FORMAT_VERSION = 3

Builder = Callable[[str, dict[str, Any]], Any]


@dataclass_transform(frozen_default=True, eq_default=False)
class Frozen:
    """Each subclass here is a frozen dataclass. Its name and its fields' names are the stored format.

    Renaming one needs a step in `migrations`. A field named in `unstored` is None once it has been saved and loaded.
    """

    kinds: ClassVar[dict[str, type["Frozen"]]] = {}
    __dataclass_fields__: ClassVar[dict[str, Any]]
    unstored: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        # A class from elsewhere could be saved, but not loaded by a model that ships this package alone.
        if cls.__module__.startswith(f"{__package__}."):
            Frozen.kinds[cls.__name__] = dataclass(frozen=True, eq=False)(cls)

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
        build = built if stored["format"] == FORMAT_VERSION else cls.migration()
        with torch.device(device):
            return _decode(stored["tree"], load_file(folder / f"{name}.safetensors", device=str(device)), build)

    @classmethod
    def migration(cls) -> Builder:
        """What builds today's objects from an earlier format's nodes. Only a registered model outlives its format."""
        raise ValueError(f"this {cls.__name__} was stored by an earlier recause")


def built(kind: str, values: dict[str, Any]) -> Frozen:
    return Frozen.kinds[kind](**values)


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
        stored = {each.name: getattr(value, each.name) for each in fields(value)} | dict.fromkeys(value.unstored)
        return {"kind": kind, **{name: _encode(each, keep) for name, each in stored.items()}}
    return value


def _decode(node: Any, arrays: dict[str, Tensor], build: Builder) -> Any:
    if isinstance(node, list):
        return tuple(_decode(element, arrays, build) for element in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    return build(node["kind"], {key: _decode(value, arrays, build) for key, value in node.items() if key != "kind"})
