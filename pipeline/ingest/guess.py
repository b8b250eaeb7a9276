"""`recause init`: a study file for a log, with guesses at its columns."""

import json
import re
import tomllib
from pathlib import Path

import polars as pl

from data_contracts.names import Col
from pipeline.config.errors import InputError
from pipeline.config.paths import files_of
from pipeline.config.study import FileSpec, Source
from pipeline.ingest.files import read_file
from pipeline.ingest.log_file import read_source
from pipeline.ingest.numbers import read_numbers
from pipeline.ingest.periods import suited_period
from pipeline.ingest.raw import RawTable
from pipeline.ingest.times import read_times

# Matched against a name in lower case with all but letters and digits removed. The earlier pattern wins.
_NAMES = {
    "user": (
        "user(id|idx|key)?|uid",
        "(customer|visitor|client|member|account|reader|reviewer)(id|key|no)?",
        ".*userid",
    ),
    "item": (
        "item(id|idx|key)?|iid",
        "(movie|product|video|article|news|song|track|book|content|post|artist|game|business)(id|key|no)|sku|asin|isbn",
        "movie|product|video|article|song|track|book|artist|game|stockcode|.*(item|article|product)id",
    ),
    "time": (
        "timestamp|time|ts|timems|datetime|eventtime|createdat",
        ".*timestamp.*|.+edat|unix.*time",
        "date|day|.+date",
    ),
    "click": ("(is|was|has)?click(ed)?", "label"),
    "engaged": ("(is)?(engaged|longview|finish(ed)?|completed?)",),
    "like": ("(is)?(liked?|purchased?|bought|favou?rited?)",),
    "rating": (".*rating|stars|score|overall",),
    "event": ("(event|action|behaviou?r|interaction)(type|name)?",),
    "slate": ("(slate|request|impression|feed)(id)?",),
}
_SHOWN = ("impression", "shown", "exposure", "skip")
_LIKED = ("like", "purchase", "buy", "order", "transaction", "favorite", "favourite")

_LOG_KEYS = """\
# window = "90d"                  # keep only the newest rows
# where = "country = 'DE'"        # keep only these rows
# min_user_clicks = 5
# min_item_clicks = 5
"""
_OTHER_TABLES = """\
# [randomised_log]                # items shown at random: the only fair test of a correction
# path = "random.csv"

# [items]
# path = "items.csv"
# id = "item_id"
# available = "stock > 0"
# keep = ["section", "price"]     # columns that a request may filter by
# max_age = "30d"                 # serve nothing older

# [features.title]                # features let CausalRec, CR, HCR and CWMI run
# kind = "text"                   # text, image, audio, video, tags or vector
# column = "title"                # or: files = "images/{id}.jpg"
# role = "exposure"               # seen before the click; or "content"

# [evaluation]
# objective = "balanced/ndcg@20"

# [tuning]
# trials = 20

# [methods.ease]                  # with no [methods], the default set runs
# [methods.dice]
"""


def draft_study(pattern: str) -> str:
    path = files_of([pattern], Path.cwd())[0]
    table = read_file(path, path.name, FileSpec(), None)
    name = re.sub(r"\W+", "-", path.name.partition(".")[0])[:64].strip("-") or "study"
    lines = [f"name = {_toml(name)}", "", "[log]", f"path = {_toml(str(Path(pattern).expanduser().absolute()))}"]
    if len(table.header) < 2:
        raise InputError(f"{path.name} seems to have one column, and a log needs at least a user and an item.")
    if any(re.fullmatch(r"[\d.,:/ -]+", column) for column in table.header) and not _named(table, "user"):
        columns = _columns_by_position(len(table.header))
        table = read_file(path, path.name, FileSpec(columns=columns), None)
        lines.append(f"columns = {_toml(columns)}  # the file has no header: check this order")
    lines += [*_id_lines(table), _time_line(table), *_feedback_lines(table)]
    lines.append(f"# slate = {_toml(_named(table, 'slate') or 'request_id')}  # rows that were shown together")
    log = tomllib.loads("\n".join(lines))["log"]
    return "\n".join([*lines, _LOG_KEYS, _split_table(Source(**log)), _OTHER_TABLES])


def _split_table(source: Source) -> str:
    """A log with times is replayed, as a live feed would meet it."""
    period, why = None, "random, time, intervened, given or backtest"
    if source.time:
        try:
            rows = pl.concat(read_source(source, path, path.name)[0] for path in files_of(source.path, Path.cwd()))
            clicks = rows.filter(Col.CLICK).select(pl.col(Col.USER_ID).rank("dense"), Col.TIME).cast(pl.Int64)
            period, why = suited_period(*clicks.to_numpy().T), "too few users return in the last part of this log"
        except InputError:
            why = "choose its `period` once `recause check` reads the log"
    if period is None:
        return f'# [split]\n# holdout = "backtest"            # {why}\n'
    return (
        '[split]\nholdout = "backtest"              # replays the last periods, with a refresh before each\n'
        f"{f'period = {_toml(period)}':34}# best set to how often you will refresh\n"
    )


def _toml(value: object) -> str:
    """JSON's strings and lists are TOML's too."""
    return json.dumps(value, ensure_ascii=False)


def _sql(column: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_]\w*", column, re.ASCII) and column.lower() != "like"
    return column if plain else '"' + column.replace('"', '""') + '"'


def _columns_by_position(count: int) -> tuple[str, ...]:
    return (
        ("user", "item", "rating", "time")
        if count == 4
        else ("user", "item", *(f"column_{n}" for n in range(3, count + 1)))
    )


def _named(table: RawTable, role: str) -> str | None:
    bare = {column: re.sub(r"[\W_]", "", column.lower()) for column in table.header}
    return next((column for pattern in _NAMES[role] for column in bare if re.fullmatch(pattern, bare[column])), None)


def _id_lines(table: RawTable) -> list[str]:
    known = {role: _named(table, role) for role in _NAMES}
    others = (column for column in table.header if column and column not in known.values())
    lines = []
    for role in ("user", "item"):
        if not (column := known[role] or next(others, None)):
            raise InputError(f"{table.name} has no column that could be the {role}. It has: {', '.join(table.header)}.")
        lines.append(f"{role} = {_toml(column)}" + ("" if known[role] else "  # a guess from its position: check it"))
    return lines


def _time_line(table: RawTable) -> str:
    column = _named(table, "time")
    if column is None:
        return '# time = "timestamp"'
    try:
        if read_times(table.column(column), "", "").null_count() <= 0.01 * len(table.rows):
            return f"time = {_toml(column)}"
    except InputError:
        pass
    return f'# time = {_toml(column)}\n# time_format = "%d/%m/%Y"  # these times cannot be read without their format'


def _feedback_lines(table: RawTable) -> list[str]:
    conditions = {}
    if column := _named(table, "event"):
        kinds = set(table.text(column).str.to_lowercase().unique())
        for key, words, test in (("click", _SHOWN, "NOT IN"), ("like", _LIKED, "IN")):
            if found := ", ".join(f"'{word}'" for word in words if word in kinds):
                conditions[key] = f"LOWER({_sql(column)}) {test} ({found})"
    for role in ("rating", "click", "engaged", "like"):
        if (column := _named(table, role)) and (top := _largest(table, column)):
            test = (
                "> 0" if role != "rating" or top <= 1 else f">= {0.8 * (5 if top <= 5 else 10 if top <= 10 else top):g}"
            )
            conditions["like" if role == "rating" else role] = f"{_sql(column)} {test}"
    examples = {
        "click": '"clicked = 1"  # by default every row is a click',
        "engaged": '"seconds > 30"',
        "like": '"rating >= 4"',
    }
    return [
        f"{key} = {_toml(conditions[key])}" if key in conditions else f"# {key} = {example}"
        for key, example in examples.items()
    ]


def _largest(table: RawTable, column: str) -> float | None:
    """None unless the column holds numbers."""
    try:
        numbers, wrong = read_numbers(table, table.column(column), "")
    except InputError:
        return None
    return None if wrong.sum() > 0.01 * len(wrong) else numbers.quantile(1.0)
