"""Vectors by content, in a folder per encoder. Files are only ever added, so any number of workers may share it."""

import logging
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from data_contracts import Col, schemas, store
from pipeline.config import progress
from pipeline.config.errors import InputError
from pipeline.features.media_files import raise_unless_the_files_fault
from pipeline.sources.remote import File, Remote, here
from pipeline.storage.digests import digest_of_file
from pipeline.storage.file_digests import FileChanged, watch

if TYPE_CHECKING:
    from pipeline.features.encoders import Encoder

_KEPT_EVERY = 128

log = logging.getLogger("recause")


@dataclass(frozen=True)
class VectorCache:
    """`revision` is the encoder's commit on the hub, or the digest of its folder."""

    folder: Path
    kind: str
    encoder: str
    revision: str
    pixels: int | None = None

    def read(self, contents: Collection[str]) -> dict[str, NDArray[np.float32]]:
        """The vectors that are here, of those with these digests."""
        wanted = pl.Series(list(contents), dtype=pl.String).implode()
        vectors: dict[str, NDArray[np.float32]] = {}
        for path in sorted(self.folder.glob("*.parquet")):
            try:
                rows = _read_part(path).filter(pl.col(Col.CONTENT).is_in(wanted))
            except (store.ContractError, FileNotFoundError):
                log.warning("%s is damaged, so its media are encoded again.", path)
                path.unlink(missing_ok=True)
                continue
            vectors.update(zip(rows[Col.CONTENT], rows[Col.VECTOR].to_numpy(), strict=True))
        return vectors

    def encode(self, sources: Mapping[str, str | File], device: str, label: str) -> dict[str, str]:
        """Add these texts or files, by digest, and return the reason for each that cannot be decoded."""
        # Importing torch takes longer than all of `recause check`.
        from pipeline.features.pretrained import load_encoder

        encoder = load_encoder(self.kind, self.encoder, device, self.revision, self.pixels)
        contents, faults = list(sources), {}
        fresh: dict[str, NDArray[np.float32]] = {}
        for start in range(0, len(contents), encoder.batch_size):
            progress.show(f"encode {label}", start, len(contents))
            batch = {}
            for content in contents[start : start + encoder.batch_size]:
                try:
                    batch[content] = _loaded(encoder, sources[content], content)
                except InputError:
                    # The file has changed or its store has failed, and neither is for good.
                    raise
                except Exception as error:  # Decoders raise all kinds of error on a damaged file.
                    raise_unless_the_files_fault(error)
                    faults[content] = f"{sources[content]} cannot be decoded ({error})"
            if batch:
                fresh.update(zip(batch, encoder.vectors(list(batch.values())), strict=True))
            if len(fresh) >= _KEPT_EVERY:
                self._add(fresh)
                fresh = {}
        if fresh:
            self._add(fresh)
        return faults

    def _add(self, vectors: Mapping[str, NDArray[np.float32]]) -> None:
        table = pl.DataFrame({Col.CONTENT: list(vectors), Col.VECTOR: np.stack(list(vectors.values()))})
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f".{uuid.uuid4().hex}.draft"
        try:
            store.write(schemas.CACHED_VECTORS, table, draft)
            draft.replace(self.folder / f"part.{digest_of_file(draft)}.parquet")
        finally:
            draft.unlink(missing_ok=True)


def _read_part(path: Path) -> pl.DataFrame:
    """A part is named by its digest, unless an earlier release wrote it."""
    if (digest := path.stem.partition(".")[2]) and digest != digest_of_file(path):
        raise store.ContractError(f"{path} is damaged.")
    return store.read(schemas.CACHED_VECTORS, path)


def _loaded(encoder: "Encoder", source: str | File, content: str) -> Any:
    """A text or a file, ready to encode. Its vector goes under `content`, so the file must still have that digest."""
    if isinstance(source, str):
        return encoder.load(source)
    if isinstance(source, Remote):
        with here(source) as path:
            return encoder.load(path)
    confirm = watch([source])
    loaded = encoder.load(source)
    if digest_of_file(source) != content:
        raise FileChanged(f"{source} changed while it was being read. Try again when it has been written.")
    confirm()
    return loaded
