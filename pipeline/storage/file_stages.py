"""A stage for each of the user's files, so that a new file costs only itself."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from pipeline.storage.digests import digest_of_file
from pipeline.storage.file_digests import FileChanged, file_digests, watch
from pipeline.storage.workspace import Record, Stage, Workspace

R = TypeVar("R", bound=Record)


def file_stages(
    workspace: Workspace,
    names: Mapping[Path, str],
    kind: str,
    record: type[R],
    build: Callable[[Path, str, Path], R],
    *,
    version: int,
    inputs: object,
) -> Iterator[Stage[R]]:
    """`build` is given a file, its name in messages, and the stage's folder. The rest is as for `Workspace.stage`."""

    def stage(path: Path, name: str, digest: str, confirm: Callable[[], None]) -> Stage[R]:
        def confirmed(folder: Path) -> R:
            try:
                return build(path, name, folder)
            finally:
                confirm()

        return workspace.stage(kind, record, confirmed, version=version, inputs=[name, digest, inputs])

    confirm = {path: watch([path]) for path in names}
    for path, digest in file_digests(workspace, names).items():
        try:
            yield stage(path, names[path], digest, confirm[path])
        except FileChanged:
            # Today's file may never stop growing, so a copy of it is read.
            with TemporaryDirectory() as scratch:
                copy = shutil.copyfile(path, Path(scratch) / path.name)
                yield stage(copy, names[path], digest_of_file(copy), watch([copy]))
