"""Known data sets: each is a set of defaults for the ordinary study keys, given the folder as its makers ship it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline.config.errors import InputError
from pipeline.config.paths import matching, scheme_of

Keys = dict[str, Any]


def with_format_defaults(keys: Keys, folder: Path) -> Keys:
    """The study's keys laid over those that its `format` supplies. Any [features] replace the format's."""
    log = keys.get("log")
    if not isinstance(log, dict) or str(log.get("format")) not in _FORMATS:
        return keys
    given: list[Any] = log["path"] if isinstance(log.get("path"), list) else [log.get("path")]
    if not given or not all(isinstance(path, str) for path in given):
        raise InputError(f'[log] format = "{log["format"]}" needs a `path` to the data set\'s folder or log file.')
    if any(map(scheme_of, given)):
        raise InputError("[log] `format` reads a folder on this machine. For a URL, name the columns instead.")
    places = [place for path in given for place in matching(path, folder)]
    defaults = _FORMATS[log["format"]](places)
    own_log = {key: value for key, value in log.items() if key != "path"}
    merged = defaults | keys | {"log": defaults["log"] | own_log}
    for table in ("items", "randomised_log"):
        if table in defaults and isinstance(own := keys.get(table), dict) and "path" not in own:
            merged[table] = defaults[table] | own
    return merged


def _files(places: list[Path], *patterns: str) -> list[Path]:
    """The files named outright, and in each folder those that match the first pattern to match any."""
    files = []
    for place in places:
        found = [place] if place.is_file() else next(filter(None, (sorted(place.glob(each)) for each in patterns)), [])
        if not found:
            raise InputError(f"{place} holds no {' or '.join(patterns)}, which this `format` expects.")
        files += found
    return files


def _beside(files: list[Path], pattern: str) -> list[str]:
    return list(dict.fromkeys(str(found) for file in files for found in sorted(file.parent.glob(pattern))))


def _names(files: list[Path]) -> list[str]:
    return [str(file) for file in files]


def _with_items(log: Keys, items: Keys, **features: Keys) -> Keys:
    return {"log": log} | ({"items": items, "features": features} if items["path"] else {})


def _movielens(places: list[Path]) -> Keys:
    files = _files(places, "ratings.csv*", "ratings.dat", "u.data")
    log = {"path": _names(files), "user": "userId", "item": "movieId", "time": "timestamp", "like": "rating >= 4"}
    genres = {"kind": "tags", "column": "genres", "separator": "|"}
    if ".csv" in files[0].suffixes:
        return _with_items(log, {"path": _beside(files, "movies.csv*"), "id": "movieId"}, genres=genres)
    headless = log | {"columns": ["userId", "movieId", "rating", "timestamp"]}
    if files[0].suffix == ".dat":
        items = {"path": _beside(files, "movies.dat"), "id": "movieId", "columns": ["movieId", "title", "genres"]}
        return _with_items(headless | {"separator": "::"}, items | {"separator": "::"}, genres=genres)
    flags = [f"genre_{number}" for number in range(19)]
    columns = ["movieId", "title", "released", "on_video", "url", *flags]
    items = {"path": _beside(files, "u.item"), "id": "movieId", "columns": columns, "separator": "|"}
    return _with_items(headless, items, genres={"kind": "vector", "column": flags})


def _kuairand(places: list[Path]) -> Keys:
    files = _files(places, "log_standard*.csv*", "data/log_standard*.csv*")
    log = {"path": _names(files), "user": "user_id", "item": "video_id", "time": "time_ms"}
    flags = {"click": "is_click = 1", "engaged": "long_view = 1", "like": "is_like = 1"}
    items = {"path": _beside(files, "video_features_basic*.csv*"), "id": "video_id"}
    random = _beside(files, "log_random*.csv*")
    keys = _with_items(log | flags, items, tags={"kind": "tags", "column": "tag", "separator": ","})
    return keys | ({"randomised_log": {"path": random}} if random else {})


def _coat(places: list[Path]) -> Keys:
    files = _files(places, "train.ascii")
    log = {"path": _names(files), "layout": "matrix", "user": "user", "item": "item", "click": "rating >= 3"}
    items = {"path": _beside(files, "user_item_features/item_features.ascii"), "layout": "vectors", "id": "item"}
    random = _beside(files, "test.ascii")
    keys = _with_items(log, items, attributes={"kind": "vector", "column": "vector"})
    return keys | ({"randomised_log": {"path": random}} if random else {})


def _recbole(places: list[Path]) -> Keys:
    files = _files(places, "*.inter")
    with files[0].open("rb") as file:
        header = file.readline(10_000).decode("latin-1")
    log = {"path": _names(files), "layout": "recbole", "user": "user_id", "item": "item_id"}
    log |= {"time": "timestamp"} if re.search(r"(^|\s)timestamp:", header) else {}
    log |= {"click": "label > 0"} if re.search(r"(^|\s)label:", header) else {}
    return _with_items(log, {"path": _beside(files, "*.item"), "layout": "recbole", "id": "item_id"})


_NEWS_FEATURES: dict[str, Keys] = {
    "title": {"kind": "text", "column": "title", "role": "exposure"},
    "abstract": {"kind": "text", "column": "abstract"},
}


def _mind(places: list[Path]) -> Keys:
    files = _files(places, "behaviors.tsv", "*/behaviors.tsv")
    sources = [
        {"path": _names(files), "layout": "mind-history", "time": "", "slate": ""},
        {"path": _names(files), "layout": "mind-slates"},
    ]
    log = {"sources": sources, "user": "user_id", "item": "news_id", "slate": "impression", "click": "click = 1"}
    columns = ["news_id", "category", "subcategory", "title", "abstract", "url", "title_entities", "abstract_entities"]
    items = {"path": _beside(files, "news.tsv"), "id": "news_id", "columns": columns, "separator": "\t"}
    timing = {"time": "time", "time_format": "%m/%d/%Y %I:%M:%S %p"}
    return _with_items(log | timing, items | {"category": "category"}, **_NEWS_FEATURES)


def _ebnerd(places: list[Path]) -> Keys:
    files = _files(places, "behaviors.parquet", "*/behaviors.parquet")
    histories = _beside(files, "history.parquet")
    sources = [{"path": histories, "layout": "ebnerd-history", "slate": ""}] * bool(histories)
    sources.append({"path": _names(files), "layout": "ebnerd-slates"})
    log = {"sources": sources, "user": "user_id", "item": "article_id", "time": "time", "slate": "impression_id"}
    articles = _beside([file.parent for file in files], "articles.parquet") or _beside(files, "articles.parquet")
    items = {"path": articles, "id": "article_id", "category": "category_str", "published": "published_time"}
    features = _NEWS_FEATURES | {"abstract": {"kind": "text", "column": ["subtitle", "body"]}}
    return _with_items(log | {"click": "click = 1", "like": "read_time >= 30"}, items, **features)


_FORMATS: dict[str, Callable[[list[Path]], Keys]] = {
    "movielens": _movielens,
    "kuairand": _kuairand,
    "coat": _coat,
    "recbole": _recbole,
    "mind": _mind,
    "ebnerd": _ebnerd,
}
