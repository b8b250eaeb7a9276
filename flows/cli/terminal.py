"""Results for a person to read."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from flows.summary import CheckSummary, RunSummary, leaderboard, registration_sentence


def _console() -> Console:
    # With markup on, an id such as [red] would vanish.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 500
    return console


def _printable(text: str) -> str:
    """Control characters in a user's text must not reach the terminal as commands."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(_printable, row))
    _console().print(table)


def _say(*sentences: str) -> None:
    for sentence in sentences:
        print(_printable(sentence))


def show_check(summary: CheckSummary) -> None:
    data, views = summary["data"], summary["split"]["test"]["views"]
    _say(
        f"{summary['name']}: {data['rows']:,} rows read, {data['rejected']:,} rejected.",
        f"{data['users']:,} users, {data['items']:,} items, {data['clicks']:,} clicks and {data['likes']:,} likes.",
        f"Hold-out: {summary['split']['holdout']}. Objective: {summary['objective']}.",
        f"Test users in each view: {', '.join(f'{view} {users:,}' for view, users in views.items())}.",
    )
    _table(
        ["method", "status", "reason"],
        ([row["method"], row["status"], row["reason"] or ""] for row in summary["methods"]),
    )
    _say(*(f"Warning: {warning}" for warning in summary["warnings"]))
    if data["rejected"]:
        _say(f"Rejected rows: {summary['tables']['rejected']}")


def show_run(summary: RunSummary) -> None:
    show_check(summary)
    _table(*leaderboard(summary))
    _say(
        *summary["verdict"],
        "",
        registration_sentence(summary["name"], summary["champion"]),
        f"Report: {summary['report']}",
    )


def show_recommendations(rows: Sequence[dict[str, Any]]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{name} {part:.3g}" for name, part in value.items())
        return f"{value:.4f}" if isinstance(value, float) else str(value)

    if rows:
        _table(list(rows[0]), ([cell(value) for value in row.values()] for row in rows))
