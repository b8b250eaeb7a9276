"""Short hashes of values and of files, by which stages are named."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python


def digest_of(value: Any) -> str:
    """The hash of anything that pydantic can write as JSON."""
    return hashlib.sha256(json.dumps(to_jsonable_python(value), sort_keys=True).encode()).hexdigest()[:20]


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]


def changed_file(folder: Path, digests: Mapping[str, str]) -> Path | None:
    """The first of these files that is missing from the folder or has another digest."""
    paths = {folder / name: digest for name, digest in digests.items()}
    return next((path for path, digest in paths.items() if not path.is_file() or digest_of_file(path) != digest), None)
