"""Results for a person to read."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from data_contracts import Col
from flows.summary import (
    CheckSummary,
    RefreshSummary,
    RunSummary,
    leaderboard,
    registration_sentence,
)
from pipeline.config.wording import per_cent, printable

_PARTS_SHOWN, _WARNINGS_SHOWN = 8, 3


def _console() -> Console:
    # With markup on, an id such as [red] would vanish.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 500
    return console


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    _console().print(table)


def say(*sentences: str) -> None:
    for sentence in sentences:
        print(printable(sentence))


def _counts(summary: CheckSummary | RefreshSummary) -> list[str]:
    data = summary["data"]
    return [
        f"{summary['name']}: {data['rows']:,} rows read, {data['rejected']:,} rejected"
        + (f", {data['anonymous']:,} without a user." if data["anonymous"] else "."),
        f"{data['users']:,} users, {data['items']:,} items, "
        f"{data['clicks']:,} clicks and {data['likes']:,} likes, not counting repeats.",
    ]


def _warnings(summary: CheckSummary | RefreshSummary) -> list[str]:
    return [f"Warning: {warning}" for warning in summary["warnings"]]


def _show_overview(summary: CheckSummary) -> None:
    data, overview = summary["data"], summary["overview"]
    first, last = data["first_time"], data["last_time"]
    say(f"Times run from {first} to {last}." if first else "There are no times.")
    for kind in (each for each in ("user", "item") if overview[each]["examples"]):
        ids = overview[kind]
        busiest = f"The busiest, {ids['busiest']!r}, has {per_cent(ids['share'])} of the clicks."
        say(f"{kind.capitalize()}s include {', '.join(map(repr, ids['examples']))}. {busiest}")
    of_likes = f", and {per_cent(summary['repeats']['likes'])} of the likes" * bool(data["likes"])
    say(f"Repeats of a user's earlier items are {per_cent(summary['repeats']['clicks'])} of the clicks{of_likes}.")
    say("Each kind of event, with repeats:")
    counts = ("rows", "clicks", "engaged", "likes")
    _table(["event", *counts], ([row["kind"], *(f"{row[key]:,}" for key in counts)] for row in overview["events"]))


def show_check(summary: CheckSummary) -> None:
    data, views = summary["data"], summary["split"]["test"]["views"]
    say(*_counts(summary))
    _show_overview(summary)
    say(f"Hold-out: {summary['split']['holdout']}. Objective: {summary['objective']}.")
    say(f"Test users in each view: {', '.join(f'{view} {users:,}' for view, users in views.items())}.")
    say(f"These methods can run: {', '.join(row['method'] for row in summary['methods'] if row['status'] == 'ok')}.")
    others: dict[str, list[str]] = {}
    for row in (row for row in summary["methods"] if row["status"] != "ok"):
        others.setdefault(row["reason"] or "", []).append(row["method"])
    say(*["These cannot:"] * bool(others), *(f"  {', '.join(methods)}: {why}." for why, methods in others.items()))
    say(*_warnings(summary))
    if data["rejected"]:
        say(f"Rejected rows: {summary['tables']['rejected']}")


def show_run(summary: RunSummary, *, verbose: bool) -> None:
    from pipeline.report.page import BRIEF

    if verbose:
        show_check(summary)
        _table(*leaderboard(summary))
        say(*(f"Bias, {each['bias']}: {each['status']}. {each['sentence']}" for each in summary["biases"]), "")
        say(*summary["verdict"], "", *summary["forecast"]["sentences"], "")
        say(registration_sentence(summary["name"], summary["champion"]))
    elif warnings := _warnings(summary):
        more = len(warnings) - _WARNINGS_SHOWN
        say(*warnings[:_WARNINGS_SHOWN], *[f"The report has {more} more warning{'s' * (more > 1)}."] * (more > 0))
    brief = Path(summary["report"]).with_name(BRIEF).read_text(encoding="utf-8")
    say("", *brief.splitlines(), f"Report: {summary['report']}")


def show_refresh(summary: RefreshSummary) -> None:
    say(*_counts(summary), *_warnings(summary), registration_sentence(summary["name"], summary["champion"]))


def _largest(parts: dict[str, float]) -> str:
    """A ranker has a part for each kind of feature, so a long list is cut to those that matter most."""
    shown = parts if len(parts) <= _PARTS_SHOWN else sorted(parts, key=lambda name: -abs(parts[name]))[:_PARTS_SHOWN]
    return ", ".join(f"{name} {parts[name]:.3g}" for name in shown)


def show_recommendations(
    rows: Sequence[dict[str, Any]], title_of: Callable[[str], str | None], extras: Sequence[str] = ()
) -> None:
    """A column that is empty in every row, such as the title in a model without any, is left out."""

    def cells(row: dict[str, Any]) -> dict[str, str]:
        return {
            Col.USER_ID: row[Col.USER_ID] or "",
            Col.ITEM_ID: row[Col.ITEM_ID],
            Col.TITLE: title_of(row[Col.ITEM_ID]) or "",
            **{name: ", ".join(cell) if isinstance(cell := row[name], list) else cell or "" for name in extras},
            Col.RANK: str(row[Col.RANK]),
            Col.SCORE: f"{row[Col.SCORE]:.4f}",
            Col.SOURCE: row[Col.SOURCE],
            "because you clicked": "; ".join(title_of(item) or item for item in row.get(Col.BECAUSE, ())),
            Col.PARTS: _largest(row.get(Col.PARTS, {})),
        }

    if table := [cells(row) for row in rows]:
        header = [name for name in table[0] if any(row[name] for row in table)]
        _table(header, ([row[name] for name in header] for row in table))
