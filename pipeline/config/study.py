"""The study file, as frozen models. docs/study.md describes every key."""

import re
from collections.abc import Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, PrivateAttr, model_validator

from data_contracts import Parts
from pipeline.config.durations import Duration
from pipeline.config.profile import FeatureType, Kind, Role
from pipeline.config.promotion import PromotionMode
from pipeline.config.settings import Settings

Format = Literal["movielens", "kuairand", "coat", "recbole", "mind", "ebnerd"]
Layout = Literal[
    "lists",
    "item-columns",
    "user-columns",
    "blocks",
    "matrix",
    "vectors",
    "recbole",
    "mind-slates",
    "mind-history",
    "ebnerd-slates",
    "ebnerd-history",
]
Holdout = Literal["random", "time", "intervened", "given", "backtest", "last"]
Part = Literal["train", "validation", "test"]
Signal = Literal["like", "engaged"]

# What `init` writes where it cannot know.
UNKNOWN = "?"
MOST_ATTRIBUTES = 64
NO_USER = ("NA", "N/A", "#N/A", "<NA>", "NaN", "NULL", "(null)", "None", "undefined", "(not set)", "\\N")


def safe_name(text: str) -> str:
    """Names become folders, registered models and deployments, so they hold nothing that any of those interprets."""
    if not re.fullmatch(r"\w([\w .-]{0,62}\w)?", text):
        raise ValueError(
            f"'{text}' must be 1 to 64 letters, digits or underscores, with spaces, dots or dashes between"
        )
    return text


def _listed(value: Any) -> Any:
    return [value] * bool(value) if isinstance(value, str) else value


def _sql(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


def _text_encoding(name: str) -> str:
    try:
        b"\0\0\0\0".decode(name or "utf-8")
    except (LookupError, ValueError):
        raise ValueError(f'\'{name}\' is no text encoding. Try "utf-8", "utf-16", "cp1252" or "cp1251"') from None
    return name


def _no_password(path: str) -> str:
    """Study files get shared, so an evident secret is refused. `addresses.public` keeps any other from being stored."""
    if re.search(r"(?is)://[^/:\[]*:(?!\d+[/?]).*@|://\S*[?&;][\w-]*(passw(or)?d|pwd|secret|token|sig\w*|key)=", path):
        raise ValueError(
            "a URL may not hold a password or a key. Put it in the environment, as in PGPASSWORD or "
            'AWS_SECRET_ACCESS_KEY, or give a database as path = "$DATABASE_URL"'
        )
    return path


def _ids(value: Any) -> Any:
    return [str(each) for each in (value if isinstance(value, list | tuple) else [value])]


Name = Annotated[str, AfterValidator(safe_name)]
OneOrMore = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Location = Annotated[str, AfterValidator(_no_password)]
Paths = Annotated[tuple[Location, ...], BeforeValidator(_listed)]
Condition = Annotated[str, BeforeValidator(_sql)]
Share = Annotated[float, Field(ge=0, le=1)]


class FileSpec(Settings):
    """Where a table is, and what cannot be told from its file. An empty value means "not set" throughout."""

    path: Paths = ()
    query: str = ""
    partition: str = ""
    columns: tuple[str, ...] = ()
    separator: str = ""
    encoding: Annotated[str, AfterValidator(_text_encoding)] = ""
    decimal: Literal["", ".", ","] = ""
    time_format: str = ""
    sheet: str = ""
    layout: Layout | Literal[""] = ""

    @model_validator(mode="after")
    def _partitions_a_query(self) -> Self:
        if self.partition and not self.query:
            raise ValueError("`partition` goes with a `query`. Folders and Delta tables name their own partitions")
        return self


class Source(FileSpec):
    user: str = ""
    item: str = ""
    time: str | tuple[str, ...] = ""
    anonymous: Annotated[tuple[str, ...], BeforeValidator(_ids)] = NO_USER
    session: str = ""
    slate: OneOrMore = ()
    position: str = ""
    propensity: str = ""
    where: Condition = ""
    click: Condition = ""
    engaged: Condition = ""
    like: Condition = ""
    dislike: Condition = ""
    value: str = ""
    context: Annotated[OneOrMore, Field(max_length=MOST_ATTRIBUTES)] = ()
    part: Part | None = None

    @property
    def time_columns(self) -> list[str]:
        return list(_listed(self.time))

    def inheriting(self, log: "Source") -> "Source":
        """This source, with the keys that it does not set taken from `[log]`. A query stays with its own `path`.

        Without a user, the session is the user.
        """
        own = self.model_fields_set | ({"query", "partition"} if self.path else set())
        source = Source(**{key: getattr(self if key in own else log, key) for key in Source.model_fields})
        return source.but(user=source.user or source.session)


class Log(Source):
    format: Format | None = None
    sources: tuple[Source, ...] = ()
    min_user_clicks: NonNegativeInt = 0
    min_item_clicks: NonNegativeInt = 0
    max_rejected_share: Share = 0.01
    window: Duration = ""

    @property
    def all_sources(self) -> list[Source]:
        return [source.inheriting(self) for source in self.sources or [Source()]]

    @model_validator(mode="after")
    def _sources_are_whole(self) -> Self:
        if self.path and self.sources:
            raise ValueError("give `path` or [[log.sources]], not both")
        if self.query and self.sources:
            raise ValueError("give each of [[log.sources]] its own `query`")
        for source in self.all_sources:
            if missing := [key for key in ("path", "user", "item") if not getattr(source, key)]:
                raise ValueError(f"set {' and '.join(f'`{key}`' for key in missing)}")
            if unknown := [key for key in ("user", "item", "click") if getattr(source, key) == UNKNOWN]:
                keys = " and ".join(f"`{key}`" for key in unknown)
                raise ValueError(f"set {keys}, which `init` could not tell. Its comments say what it saw")
        return self


class Served(Settings):
    """What `recause serve --log` wrote. A row of the log answers an impression that came at most `within` before it."""

    path: Annotated[Paths, Field(min_length=1)]
    within: Annotated[Duration, Field(min_length=1)] = "30m"


class Items(FileSpec):
    """`max_age` alone needs no file."""

    id: str = ""
    title: str = ""
    available: Condition = ""
    category: str = ""
    published: str = ""
    keep: OneOrMore = ()
    max_age: Duration = ""

    @model_validator(mode="after")
    def _file_is_whole(self) -> Self:
        if not self.path and self.model_fields_set != {"max_age"}:
            raise ValueError("set `path`")
        if self.path and not self.id:
            raise ValueError("set `id`")
        return self


class Users(FileSpec):
    """Here `columns` are the attributes to use, so a file without a header has its names under `header`."""

    id: Annotated[str, Field(min_length=1)]
    columns: Annotated[OneOrMore, Field(max_length=MOST_ATTRIBUTES)] = ()
    header: tuple[str, ...] = ()


class FeatureSpec(FileSpec):
    """For tags, `separator` is the one between the tags in a cell, and `file_separator` the one in its own file."""

    kind: Kind
    role: Role = "content"
    column: OneOrMore = ()
    files: Location = ""
    id: str = ""
    file_separator: str = ""
    encoder: str = ""
    pixels: Annotated[int, Field(ge=16, le=768)] | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.column) == bool(self.files):
            raise ValueError("give either `column` or `files`")
        if self.files and (self.kind == "tags" or "{id}" not in self.files):
            raise ValueError("tags come from a `column`" if self.kind == "tags" else "`files` must contain {id}")
        if self.encoder and self.kind in ("tags", "vector"):
            raise ValueError(f"a {self.kind} feature takes no `encoder`")
        if self.pixels and self.kind not in ("image", "video"):
            raise ValueError("only an image or a video feature takes `pixels`")
        if len(self.column) > 1 and self.kind in ("image", "audio", "video"):
            raise ValueError(f"an {self.kind} feature takes one `column`")
        return self


class SplitSettings(Settings):
    holdout: Holdout | None = None
    shares: tuple[Share, Share, Share] = (0.7, 0.1, 0.2)
    cuts: Annotated[tuple[str | int | float | datetime | date, ...], Field(min_length=2, max_length=2)] | None = None
    balanced_share: Annotated[float, Field(gt=0, lt=1)] = 0.4
    period: Annotated[Duration, Field(min_length=1)] = "1d"
    periods: Annotated[int, Field(ge=2, le=64)] = 8

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if abs(sum(self.shares) - 1) > 1e-6 or not all(self.shares):
            raise ValueError("the three `shares` must be above 0 and add up to 1")
        if self.cuts and self.holdout not in (None, "time"):
            raise ValueError('`cuts` go with holdout = "time"')
        return self


class EvaluationSettings(Settings):
    objective: str = ""
    exclude: Literal["clicked", "liked", "none"] = "clicked"
    mask_validation: bool = True
    k: Annotated[tuple[Annotated[int, Field(ge=1, le=1000)], ...], Field(min_length=1)] = (5, 10, 20)
    post_click: Signal | None = None
    min_natural_share: Share = 0.9
    min_liked_share: Share = 0.5
    seeds: Annotated[int, Field(ge=1, le=100)] = 1


class TuningSettings(Settings):
    trials: NonNegativeInt = 0
    parallel: PositiveInt = 1


class Promotion(Settings):
    max_shrink: Share = 0.3
    max_drop: Share = 0.3
    mode: PromotionMode = "advice"
    max_days: Annotated[float, Field(gt=0)] = 28


class HealthLimits(Settings):
    max_change: Annotated[float, Field(gt=1)] = 4.0
    max_share_rise: Share = 0.2
    max_rounded_ids: Share = 0.01
    max_item_loss: Share = 0.5
    min_users: PositiveInt = 20
    days: Annotated[int, Field(ge=2)] = 14
    champions: Annotated[int, Field(ge=1, le=100)] = 14


class Alerts(Settings):
    notify: OneOrMore = ()

    @model_validator(mode="after")
    def _names_blocks(self) -> Self:
        for block in self.notify:
            if not re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+", block):
                raise ValueError("each entry must be a Prefect block's type and name, such as slack-webhook/on-call")
        return self


class Refresh(Settings):
    keep: PositiveInt = 3


class Boost(Settings):
    where: Condition
    share: Share


class ListControls(Settings):
    """What a request gets where it does not say."""

    max_per: dict[str, PositiveInt] = Field(default_factory=dict)
    diversity: Share = 0.0
    pin: Annotated[tuple[str, ...], BeforeValidator(_ids)] = ()
    boost: Boost | None = None

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class Study(Settings):
    """A whole study. Paths in it are relative to `folder`."""

    version: Literal[1] = 1
    name: Name
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    log: Log
    randomised_log: Source | None = None
    served: Served | None = None
    truth: FileSpec | None = None
    items: Items | None = None
    users: Users | None = None
    features: dict[Name, FeatureSpec] = Field(default_factory=dict)
    split: SplitSettings = SplitSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    tuning: TuningSettings = TuningSettings()
    promotion: Promotion = Promotion()
    health: HealthLimits = HealthLimits()
    alerts: Alerts = Alerts()
    refresh: Refresh = Refresh()
    lists: ListControls = ListControls()
    methods: dict[Name, dict[str, Any]] = Field(default_factory=dict)

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _origin: str = PrivateAttr("")
    _overrides: tuple[str, ...] = PrivateAttr(())

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def origin(self) -> str:
        """The file that it was read from, or else its name."""
        return self._origin or self.name

    @property
    def overrides(self) -> tuple[str, ...]:
        """The changes that were made to that file's keys, with only the public parts of any URL."""
        return self._overrides

    def at(self, folder: Path, origin: str = "", overrides: Sequence[str] = ()) -> Self:
        study = self.model_copy()
        study._folder, study._origin, study._overrides = folder, origin, tuple(overrides)
        return study

    @property
    def holdout(self) -> Holdout:
        sources = self.log.all_sources
        if self.split.holdout:
            return self.split.holdout
        if any(source.part for source in sources):
            return "given"
        if self.split.model_fields_set & {"period", "periods"}:
            return "backtest"
        has_impressions = any(source.time and (source.slate or source.propensity) for source in sources)
        return "time" if self.split.cuts or self.served or has_impressions else "random"

    @property
    def has_propensities(self) -> bool:
        return bool(self.served) or any(source.propensity for source in self.log.all_sources)

    @property
    def has_sessions(self) -> bool:
        return any(source.session for source in self.log.all_sources)

    @property
    def has_values(self) -> bool:
        return any(source.value for source in self.log.all_sources)

    @property
    def context(self) -> list[str]:
        """The columns that any source names."""
        return list(dict.fromkeys(name for source in self.log.all_sources for name in source.context))

    @property
    def sessions_are_users(self) -> bool:
        return all(source.session == source.user for source in self.log.all_sources)

    @property
    def has_order(self) -> bool:
        """Whether the hold-out puts each user's held-out clicks after the others."""
        return self.holdout in ("time", "backtest", "given", "last")

    @property
    def only_explores(self) -> bool:
        """Whether any randomised rows are those that the server drew."""
        return bool(self.served) and self.randomised_log is None

    @property
    def item_file(self) -> Items | None:
        return self.items if self.items and self.items.path else None

    @property
    def max_age(self) -> str:
        return self.items.max_age if self.items else ""

    @property
    def feature_types(self) -> dict[str, FeatureType]:
        return {name: FeatureType(spec.kind, spec.role) for name, spec in self.features.items()}

    @property
    def randomised_source(self) -> Source | None:
        """How the randomised log is read. Only relevance is taken from it, so it need not have the other columns."""
        if self.randomised_log is None:
            return None
        source = self.randomised_log.inheriting(self.log).but(time="", slate=(), position="", propensity="")
        source = source.but(session="", dislike="", value="", context=())
        return source.but(click="", engaged="") if source.like else source

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        sources = self.log.all_sources
        parts = {source.part for source in sources}
        if self.holdout == "given" and parts != set(Parts.ALL):
            raise ValueError(
                'holdout = "given" needs [[log.sources]] that each have a `part`: train, validation and test'
            )
        if self.holdout != "given" and parts != {None}:
            raise ValueError('`part` goes with holdout = "given"')
        by_time = {
            "[served]": self.served,
            f'holdout = "{self.holdout}"': self.holdout in ("time", "backtest"),
            "`window`": self.log.window,
            "`max_age`": self.max_age,
        }
        for key, used in by_time.items():
            if used and not any(source.time for source in sources):
                raise ValueError(f"{key} needs `time` under [log]")
        if self.served and any(source.propensity for source in sources):
            raise ValueError("give [served] or `propensity` under [log], not both, or impressions would count twice")
        for key in ("randomised_log", "truth", "users"):
            if (table := getattr(self, key)) and not table.path:
                raise ValueError(f"[{key}] needs a `path`")
        if len({name.strip().casefold() for name in self.context}) < len(self.context):
            raise ValueError("`context` names one column in two spellings")
        for name, feature in self.features.items():
            if feature.column and not (self.item_file or (feature.path and feature.id)):
                raise ValueError(
                    f"[features.{name}] reads a column, so it needs [items], or a `path` and `id` of its own"
                )
        return self
