"""Versions and events to feed to `transition`, with only what a case is about spelled out."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from flows.promotion.events import ExperimentTerms, Registered, RunFinished
from flows.promotion.rulings import rule_on_run
from flows.promotion.state import ServingState, Version
from flows.promotion.transitions import transition

START = datetime(2024, 1, 1, tzinfo=UTC)
TERMS = ExperimentTerms("test", 0.5, "clicks", START)


def version(number, method, *, origin=None, day=None):
    """A version that holds the data of one `day`, by default that of its number."""
    origin, day = origin or number, number if day is None else day
    return Version(
        number=number,
        origin=origin,
        method=method,
        recipe=method,
        kind=method,
        fingerprint=f"fingerprint {number}",
        origin_fingerprint=f"fingerprint {origin}",
        data=f"day {day}",
        read_at=START + timedelta(days=day),
    )


def serving(champion, **others):
    """The state in which this version is the champion, with its own data."""
    return ServingState(champion=champion, clicks=champion, stock=champion).but(**others)


def run(state, winner, advice, *, winner_is=(), **changes):
    """A run that began in this state. `winner_is` has the roles of a stand-in that the winner fills itself."""
    finished = RunFinished(
        winner=winner,
        advice=advice,
        reason="it won",
        mode="advice",
        safety_hold=None,
        stock_news="all",
        compared_with=state.champion and state.champion.recipe,
        incumbent="sound" if state.champion else "none",
        stand_ins=dict.fromkeys(winner_is, Registered(winner)),
        is_only_method=False,
        is_randomised=False,
        terms=TERMS,
    )
    return replace(finished, **changes)


def finish(state, finished, fault=None):
    """The state and the ruling after a run. A stand-in is registered when it is needed, and named after its role."""
    ruling = rule_on_run(state, finished)
    if role := ruling.stand_in_needed:
        method = state.champion.method if role == "incumbent" else role
        stand_in = version(finished.winner.number + 1, method, day=finished.winner.number)
        finished = replace(finished, stand_ins={**finished.stand_ins, role: Registered(stand_in, fault)})
        ruling = rule_on_run(state, finished)
    return transition(state, finished), ruling


def aliases(state):
    return {alias: (held.method, held.number) for alias, held in state.aliases.items()}
