"""Reading the tags in which the releases up to 08ddf6f kept what is served, as today's one record."""

import json
from collections.abc import Iterable, Mapping

from flows.mlflow.registry import Registry
from flows.mlflow.versions import find_version
from flows.promotion.state import CHAMPION, MOST_BARRED, MOST_TESTS, FinishedTest, ServingState, Version
from pipeline.experiments.design import ARMS, CHALLENGER, CONTROL, Arm, Design
from pipeline.storage.digests import digest_of

# The versions to which recause itself last moved the champion. There were two while it was moving.
_PROMOTED = "recause.promoted"
_PINNED = "recause.rollback"
# The first releases' pin stopped refreshes too, so this is a freeze.
_FROZEN = "recause.pinned"
_BARRED = "recause.barred"
_CLICKS = "recause.clicks"
_STOCK = "recause.stock"
_EXPERIMENT = "recause.experiment"
_TESTS = "recause.experiment.pairs"

OLD_SERVING_TAGS = (_PROMOTED, _PINNED, _FROZEN, _BARRED, _CLICKS, _STOCK, _EXPERIMENT, _TESTS)
# It holds a `LastRun` of format 1.
OLD_LAST_RUN_TAG = "recause.baseline"


def state_from_old_tags(registry: Registry, tags: Mapping[str, str], aliases: Mapping[str, int]) -> ServingState:
    """Return the state as recause last left it. The caller adds any move that was made through MLflow since."""

    def numbers(tag: str) -> list[int]:
        return [int(number) for number in tags.get(tag, "").split()]

    def versions(tag: str) -> list[Version | None]:
        return [find_version(registry, number) for number in numbers(tag)]

    champion = find_version(registry, aliases.get(CHAMPION))
    is_pinned = _PINNED in tags or _FROZEN in tags
    if champion and numbers(_PROMOTED) and champion.number not in numbers(_PROMOTED):
        champion = versions(_PROMOTED)[-1] or champion
        is_pinned = True

    state = ServingState(
        champion=champion,
        challenger=find_version(registry, aliases.get(CHALLENGER)),
        control=find_version(registry, aliases.get(CONTROL)),
        barred=tuple(tags.get(_BARRED, "").split()[-MOST_BARRED:]),
        finished_tests=_finished_tests(tags.get(_TESTS, "[]")),
    )
    if _EXPERIMENT in tags:
        state = _with_design(state, Design.model_validate_json(tags[_EXPERIMENT]))
    if champion is None:
        return state
    if champion.number in numbers(_FROZEN):
        return state.but(pin="frozen", clicks=champion, stock=champion)
    clicks = _newest([champion, *versions(_CLICKS)])
    stock = _newest([clicks, *versions(_STOCK)])
    # It is not known whether a held version's log was cut short, and such a version only ever withdrew items.
    return state.but(pin="pinned" if is_pinned else None, clicks=clicks, stock=stock, stock_only_withdraws=True)


def _newest(versions: Iterable[Version | None]) -> Version:
    return max(filter(None, versions), key=lambda version: version.read_at)


def _with_design(state: ServingState, design: Design) -> ServingState:
    """Kinds of recipe were spelled out, and are now digests. A test that has lost an arm's alias is over."""
    changes: dict[str, Arm] = {}
    for name in ARMS:
        arm = getattr(design, name)
        changes[name] = arm.model_copy(update={"kind": digest_of(arm.kind)})
    design = design.model_copy(update=changes)
    if not design.stopped and (state.champion is None or state.challenger is None):
        design = design.model_copy(update={"stopped": design.started})
    return state.but(last_experiment=design)


def _finished_tests(stored: str) -> tuple[FinishedTest, ...]:
    tests = []
    for pair in json.loads(stored)[-MOST_TESTS:]:
        control, challenger = map(digest_of, pair["kinds"])
        winner = digest_of(pair["winner"]) if pair["winner"] else None
        tests.append(FinishedTest(kinds=(control, challenger), winner=winner))
    return tuple(tests)
