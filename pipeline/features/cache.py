"""Vectors by content, in a folder per encoder. Files are only ever added, so any number of workers may share it."""

import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from data_contracts import schemas, store
from data_contracts.names import Col
from pipeline.features.encoders import load_encoder
from pipeline.storage.atomic import replacing

_KEPT_EVERY = 128


@dataclass(frozen=True)
class VectorCache:
    folder: Path
    kind: str
    encoder: str

    def read(self, contents: Collection[str]) -> dict[str, NDArray[np.float32]]:
        """The vectors that are here, of those with these digests."""
        wanted = pl.Series(list(contents), dtype=pl.String).implode()
        vectors: dict[str, NDArray[np.float32]] = {}
        for path in sorted(self.folder.glob("*.parquet")):
            rows = store.read(schemas.CACHED_VECTORS, path).filter(pl.col(Col.CONTENT).is_in(wanted))
            vectors.update(zip(rows[Col.CONTENT], rows[Col.VECTOR].to_numpy(), strict=True))
        return vectors

    def encode(self, sources: Mapping[str, str | Path], device: str, label: str) -> dict[str, str]:
        """Add these texts or files, by digest, and return the reason for each that cannot be decoded."""
        encoder = load_encoder(self.kind, self.encoder, device)
        contents, faults = list(sources), {}
        fresh: dict[str, NDArray[np.float32]] = {}
        with tqdm(desc=label, total=len(contents), unit="item", leave=False, disable=None) as bar:
            for start in range(0, len(contents), encoder.batch_size):
                batch = {}
                for content in contents[start : start + encoder.batch_size]:
                    try:
                        batch[content] = encoder.load(sources[content])
                    except Exception as error:  # Decoders raise all kinds of error on a damaged file.
                        faults[content] = f"{sources[content]} cannot be decoded ({error})"
                    bar.update()
                if batch:
                    with torch.inference_mode():
                        fresh.update(zip(batch, encoder.encode(list(batch.values())).cpu().numpy(), strict=True))
                if len(fresh) >= _KEPT_EVERY:
                    self._add(fresh)
                    fresh = {}
        if fresh:
            self._add(fresh)
        return faults

    def _add(self, vectors: Mapping[str, NDArray[np.float32]]) -> None:
        table = pl.DataFrame({Col.CONTENT: list(vectors), Col.VECTOR: np.stack(list(vectors.values()))})
        with replacing(self.folder / f"{uuid.uuid4().hex}.parquet") as draft:
            store.write(schemas.CACHED_VECTORS, table, draft)
