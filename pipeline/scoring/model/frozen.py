"""Trees of dataclasses whose leaves are tensors, stored as JSON and safetensors. Nothing is pickled.

The JSON file has the tree, and refers to each tensor by its name in the safetensors file. A `Ragged` is stored as:

    {"format": 3, "tree": {"kind": "Ragged", "offsets": {"array": "0"}, "values": {"array": "1"}}}

A tuple is stored as a list. Text, numbers, flags and None are stored as they are.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self, dataclass_transform

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

FORMAT_VERSION = 4
# From this format on, later ones have only added fields that have defaults. Format 4 added an item column's zone, a
# history's ratings, a snapshot's causes and a recommender's scorer of new items.
_OLDEST_WITHOUT_MIGRATION = 3
# In a registered model this package has another name.
_SCORING_PACKAGE = __name__.removesuffix(".model.frozen")

# Makes one node of a stored tree, from its kind and from its fields' loaded values under their stored names.
Builder = Callable[[str, dict[str, Any]], Any]


@dataclass_transform(frozen_default=True, eq_default=False)
class Frozen:
    """The base of all that a model stores. Each subclass in this package becomes a frozen dataclass.

    A field may hold a tensor, another `Frozen`, text, a number, a flag, None, or a tuple of these. Instances are
    compared and hashed by identity.

    A class that can be stored gives its name in the files as `stored_as`, so the class itself is free to be renamed:

        class Dot(Scorer, stored_as="Dot", stored_fields={"user_vectors": "users"}): ...

    Changing a stored name needs a step in `migrations`.

    Attributes:
        kinds: Every class that can be stored, by its `stored_as`. A class is entered when its module is imported.
        stored_as: The class's name in the files, or None if it is only a base. It is not inherited.
        stored_fields: Each field's name in the files, where the two differ. It is inherited.
        unstored: The fields that are left out of the files, and so are None after loading.
    """

    kinds: ClassVar[dict[str, type["Frozen"]]] = {}
    stored_as: ClassVar[str | None] = None
    stored_fields: ClassVar[dict[str, str]] = {}
    unstored: ClassVar[tuple[str, ...]] = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, stored_as: str | None = None, stored_fields: dict[str, str] | None = None) -> None:
        cls.stored_as = stored_as
        cls.stored_fields = cls.stored_fields | (stored_fields or {})
        # A class from elsewhere could be saved, but not loaded by a model that ships this package alone.
        if not cls.__module__.startswith(f"{_SCORING_PACKAGE}."):
            return
        dataclass(frozen=True, eq=False)(cls)
        if stored_as:
            Frozen.kinds[stored_as] = cls

    @classmethod
    def fields_by_stored_name(cls) -> dict[str, str]:
        """Return the name of each field, under the name that it has in the files."""
        field_names = {}
        for field in fields(cls):
            stored_name = cls.stored_fields.get(field.name, field.name)
            field_names[stored_name] = field.name
        return field_names

    def to(self, device: torch.device | str) -> Self:
        """Return a new tree with every tensor on this device. A tensor that is there already is not copied."""
        moved = {field.name: _move(getattr(self, field.name), device) for field in fields(self)}
        return type(self)(**moved)

    def is_finite(self) -> bool:
        """Return whether no tensor that would be stored has a NaN or an infinity.

        Raises:
            TypeError: As for `save`.
        """
        arrays: list[Tensor] = []
        _encode(self, arrays.append)
        return all(_is_array_finite(array) for array in arrays)

    def save(self, folder: Path, name: str) -> None:
        """Write `<name>.json` and `<name>.safetensors`. A tensor that the tree holds twice is written once.

        Raises:
            TypeError: The tree holds a class from outside this package, or one without `stored_as`.
            OSError: A file cannot be written.
        """
        collector = _ArrayCollector()
        tree = _encode(self, collector.add)
        save_arrays(collector.arrays, folder / f"{name}.safetensors")
        text = json.dumps({"format": FORMAT_VERSION, "tree": tree})
        (folder / f"{name}.json").write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, folder: Path, name: str, device: torch.device | str = "cpu") -> Self:
        """Read what `save` wrote. The files say which class it is, so `Scorer.load` loads any scorer.

        Raises:
            ValueError: The format is newer than this code's, or is an older one for which the class has no `migration`.
        """
        stored = json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))
        version = stored["format"]
        if version > FORMAT_VERSION:
            raise ValueError(f"{folder} has model format {version}, which needs a newer recause")
        build = build_frozen if version >= _OLDEST_WITHOUT_MIGRATION else cls.migration()
        # A migration may make tensors of its own, which belong on the same device.
        with torch.device(device):
            arrays = load_file(folder / f"{name}.safetensors", device=str(device))
            return _decode(stored["tree"], arrays, build)

    @classmethod
    def migration(cls) -> Builder:
        """Return a `Builder` that makes current objects from the nodes of an earlier format.

        Only a `Recommender` has to be readable across formats, so by default this raises `ValueError`.
        """
        raise ValueError(f"this {cls.__name__} was stored by an earlier recause")


def build_frozen(kind: str, values: dict[str, Any]) -> Frozen:
    """Make the object that is stored as `kind`, from values under their stored names."""
    cls = Frozen.kinds[kind]
    field_names = cls.fields_by_stored_name()
    arguments = {field_names[stored_name]: value for stored_name, value in values.items()}
    return cls(**arguments)


def save_arrays(arrays: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file. A failure, such as a full disk, raises `OSError` and not the library's own error."""
    try:
        save_file(arrays, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


class _ArrayCollector:
    """Gathers a tree's tensors in `arrays`, each once and in the form that safetensors takes."""

    def __init__(self) -> None:
        self.arrays: dict[str, Tensor] = {}
        self._names_by_identity: dict[int, str] = {}
        self._storage_addresses: set[int] = set()

    def add(self, array: Tensor) -> str:
        """Return the tensor's name in the file."""
        if id(array) in self._names_by_identity:
            return self._names_by_identity[id(array)]
        plain = array.detach().cpu().contiguous()
        address = plain.untyped_storage().data_ptr()
        name = str(len(self.arrays))
        # safetensors refuses two arrays that share memory.
        self.arrays[name] = plain.clone() if address in self._storage_addresses else plain
        self._storage_addresses.add(address)
        self._names_by_identity[id(array)] = name
        return name


def _move(value: Any, device: torch.device | str) -> Any:
    """Return a field's value, with every tensor in it on the device."""
    if isinstance(value, tuple):
        return tuple(_move(element, device) for element in value)
    if isinstance(value, Tensor | Frozen):
        return value.to(device)
    return value


def _is_array_finite(array: Tensor) -> bool:
    if not array.numel():
        return True
    # The two extremes show any NaN or infinity, without a mask as large as the array.
    extremes = torch.stack(array.aminmax())
    return bool(extremes.isfinite().all())


def _encode(value: Any, name_array: Callable[[Tensor], object]) -> Any:
    """Return a field's value as JSON's types. Each tensor is handed to `name_array`, and replaced by its name."""
    if isinstance(value, Tensor):
        return {"array": name_array(value)}
    if isinstance(value, tuple):
        return list(value) if _is_all_text(value) else [_encode(element, name_array) for element in value]
    if not isinstance(value, Frozen):
        return value

    if Frozen.kinds.get(value.stored_as or "") is not type(value):
        name = type(value).__name__
        raise TypeError(f"{name} is not one of the built-in scoring rules, so a registered model could not load it")
    node = {"kind": value.stored_as}
    for stored_name, field_name in value.fields_by_stored_name().items():
        if field_name in value.unstored:
            node[stored_name] = None
        else:
            node[stored_name] = _encode(getattr(value, field_name), name_array)
    return node


def _is_all_text(values: Iterable[Any]) -> bool:
    """Return whether these are all text or None, as a million ids or titles are, and so need no step each."""
    return set(map(type, values)) <= {str, type(None)}


def _decode(node: Any, arrays: dict[str, Tensor], build: Builder) -> Any:
    """Undo `_encode`. A node's children are built before it is."""
    if isinstance(node, list):
        return tuple(node) if _is_all_text(node) else tuple(_decode(element, arrays, build) for element in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]

    values = {}
    for stored_name, child in node.items():
        if stored_name != "kind":
            values[stored_name] = _decode(child, arrays, build)
    return build(node["kind"], values)
