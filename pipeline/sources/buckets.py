"""Files in an object store or on a web server, through fsspec."""

import glob
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.config.addresses import public
from pipeline.config.errors import InputError
from pipeline.config.paths import MARKERS, data_parts, scheme_of
from pipeline.sources.remote import Remote, reading
from pipeline.storage.digests import digest_of

BUCKETS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
}
_EXTRAS = BUCKETS | dict.fromkeys(("http", "https", "hf"), "")
# What each store calls the version of an object, the surest first.
_VERSIONS = ("ETag", "etag", "blob_id", "Last-Modified")
_FILE_TYPE = r"(?i)(?:\.(?:csv|tsv|txt|dat|jsonl?|ndjson|parquet|pq|xls[xmb]?|ods|zip|gz|bz2|xz|zst))*$"


@dataclass(frozen=True)
class StoredObject(Remote):
    url: str = field(repr=False)
    store: Any = field(compare=False, repr=False)

    def download(self, path: Path) -> None:
        with reading(self.url):
            self.store.get_file(self.url, str(path))

    def state_now(self) -> str | None:
        with reading(self.url):
            return _state(self.store.info(self.url), self.name, self.url)


class Store:
    """The store that a URL names. Its client takes its credentials from the environment."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._scheme = scheme_of(url)
        if self._scheme not in _EXTRAS:
            raise InputError(
                f"{public(url)} is in no store that recause reads ({', '.join(_EXTRAS)}). For a database, set `query`."
            )
        with reading(url, _EXTRAS[self._scheme]):
            self._client = fsspec.filesystem(self._scheme, use_listings_cache=False, skip_instance_cache=True)

    def holds(self, url: str) -> bool:
        with reading(url):
            return self._scheme in BUCKETS and not glob.has_magic(url) and self._client.exists(url)

    def below(self, url: str, depth: int | None = None) -> dict[str, StoredObject]:
        """Every object that is not empty under a prefix, by its URL."""
        with reading(url):
            found = self._client.find(url, maxdepth=depth, detail=True).values()
        objects = (self._object(url, each) for each in found if each["type"] == "file" and each["size"] != 0)
        return {each.url: each for each in objects}

    def files(self, pattern: str) -> list[StoredObject]:
        """As for a path on this machine: a file, a glob, or a folder that stands for its part files."""
        with reading(pattern):
            try:
                is_glob = glob.has_magic(pattern)
                found = self._client.glob(pattern, detail=True).values() if is_glob else [self._client.info(pattern)]
            except FileNotFoundError:
                found = []
        places = {self._object(pattern, each): each["type"] == "file" for each in found}
        files = [each for each, is_file in places.items() if is_file and PurePosixPath(each.name).name not in MARKERS]
        for folder in [] if files else [each.url for each in places]:
            objects = {name.removeprefix(f"{folder}/"): each for name, each in self.below(folder).items()}
            files += [objects[name] for name in data_parts(public(folder), objects)]
        if not files:
            raise InputError(f"No file matches {public(pattern)}.")
        return sorted(files, key=lambda each: each.url.split("/"))

    def _object(self, asked: str, details: dict[str, Any]) -> StoredObject:
        """A listing drops the scheme, and Azure's also the account."""
        name = details["name"].rstrip("/")
        if self._scheme in BUCKETS:
            name = "/".join([*asked.split("/")[:3], *name.split("/")[1:]])
        url = name = name if scheme_of(name) else f"{self._scheme}://{name}"
        if self._scheme in ("http", "https") and (shown := public(url, answered=True)) != url:
            # The end of a query may be all that tells the file's type, as in export?file=log.parquet.
            ending = re.findall(_FILE_TYPE, url)[0]
            name = shown.removesuffix("?***").removesuffix(ending) + ending
        return StoredObject(name, _state(details, name, url), url, self._client)


def _state(details: dict[str, Any], name: str, url: str) -> str | None:
    """Two URLs may have the same public name, and must not be taken for one file."""
    version = next((str(details[key]).strip('"') for key in _VERSIONS if details.get(key)), None)
    return version and f"{details['size']} {version}{digest_of(url) if url != name else ''}"
