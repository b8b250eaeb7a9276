"""What every registered method must do for a history, a refresh, a similar item and an explanation."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close

from pipeline.dataset.stand_ins import stand_ins
from pipeline.methods.registry import BUILT_IN
from pipeline.metrics.validator import Validator
from pipeline.scoring.linear import Dot
from pipeline.scoring.query import ClickHistory, Query, Update
from pipeline.scoring.ragged import PADDING, Ragged
from pipeline.scoring.ranker import rank
from pipeline.scoring.scorer import Scorer
from pipeline.scoring.wrappers import Blend, log_popularity
from pipeline.training import fold_in
from pipeline.training.context import MAIN
from tests.planted import BLOCKS, IMPERSONAL, ITEMS, USERS, checkerboard, fitted

DATA, VIEW = checkerboard()
EVERYONE = torch.arange(USERS)
HISTORY = ClickHistory.of(DATA.user, DATA.item, DATA.time, USERS, True, None)
PERSONAL = [*(name for name in BUILT_IN if name not in IMPERSONAL), "blend"]


@cache
def variants(name):
    if name == "blend":
        parts = variants("ease")[MAIN], variants("dice")[MAIN], log_popularity(DATA.popularity)
        return {MAIN: Blend(parts, ("ease", "dice", "penalty"), (1.0, 0.5, -0.1), DATA.seen)}
    return fold_in.with_fold_in(fitted(name, DATA, epochs=20).readings, DATA)


def stranger(*items):
    clicks = Ragged(torch.tensor([0, len(items)]), torch.tensor(items))
    return Query(torch.tensor([PADDING]), ClickHistory(clicks, torch.zeros(len(items), dtype=torch.long), True), clicks)


@pytest.mark.parametrize("name", PERSONAL)
def test_strangers_are_answered_from_their_history(name):
    query = Query(torch.full_like(EVERYONE, PADDING), HISTORY, DATA.seen)
    # Chance is about 0.2.
    assert Validator(VIEW, "recall@8")(variants(name)[MAIN].answering(query)) > 0.85


@pytest.mark.parametrize("name", [*BUILT_IN, "blend"])
def test_a_user_with_no_new_click_keeps_their_scores_through_a_refresh_and_saving(name, tmp_path):
    same_items = stand_ins(torch.arange(ITEMS), DATA.popularity, HISTORY.items, None)
    update = Update(
        EVERYONE, HISTORY, HISTORY.moments, DATA.seen, same_items, DATA.non_clicks.values.bincount(minlength=ITEMS)
    )
    slates = torch.tensor([[5, 2, 40, PADDING]]).expand(USERS, -1)
    for scorer in variants(name).values():
        scorer.refreshed(update).save(tmp_path, "model")
        refreshed = Scorer.load(tmp_path, "model")
        assert_close(refreshed.score(EVERYONE), scorer.score(EVERYONE), atol=1e-4, rtol=1e-4)
        assert_close(
            refreshed.score(EVERYONE, slates)[:, :3], scorer.score(EVERYONE, slates)[:, :3], atol=1e-4, rtol=1e-4
        )
        assert (
            refreshed.explain(EVERYONE).keys()
            == refreshed.explain(EVERYONE, slates).keys()
            == scorer.explain(EVERYONE).keys()
        )


@pytest.mark.parametrize("name", PERSONAL)
def test_a_refresh_places_new_items_by_their_first_clicks_or_their_features(name):
    # Items 48 to 51 are clicked by a user of each block, 52 to 55 have only features, and 56 has nothing.
    block = torch.arange(BLOCKS)
    user, item = torch.cat([DATA.user, block, USERS + block]), torch.cat([DATA.item, ITEMS + block, ITEMS + block])
    history = ClickHistory.of(user, item, torch.zeros_like(user), USERS + BLOCKS, True, None)
    image = DATA.features["image"].vectors
    vectors = torch.cat([image, torch.zeros(BLOCKS, 8), image[:BLOCKS], torch.zeros(1, 8)])
    rows = torch.cat([torch.arange(ITEMS), torch.full((9,), PADDING)])
    users = torch.cat([EVERYONE, torch.full((BLOCKS,), PADDING)])
    update = Update(
        users, history, history.moments, history.items, stand_ins(rows, DATA.popularity, history.items, vectors)
    )
    scorer, everyone = variants(name)[MAIN].refreshed(update), torch.arange(USERS + BLOCKS)
    scores = scorer.score(everyone)
    for new in (scores[:, ITEMS : ITEMS + 4], scores[:, ITEMS + 4 : ITEMS + 8]):
        right = new.argmax(1) == everyone % BLOCKS
        assert right[:USERS].float().mean() > 0.85
        # The last four users are new too, and have clicked only a new item. `cr` needs more than one click.
        assert right[USERS:].sum() >= 3 or name == "cr"
    assert (scores[:, -1] <= scores.median(1).values).all()
    if not name.startswith("cwmi"):
        slates = torch.tensor([[56, 3, 49, 54]]).expand(len(everyone), -1)
        assert_close(scorer.score(everyone, slates), scores[:, slates[0]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", PERSONAL)
def test_the_likest_items_are_of_the_same_block(name):
    items = torch.arange(8, 20)
    likest = variants(name)[MAIN].likeness(items).scatter(1, items[:, None], -torch.inf).topk(3).indices
    assert (likest % BLOCKS == items[:, None] % BLOCKS).float().mean() > 0.85


@pytest.mark.parametrize("name", PERSONAL)
def test_the_click_that_weighs_most_is_of_the_items_own_block(name):
    scorer, query = variants(name)[MAIN], stranger(20, 22, 24, 26)
    listed = rank(scorer.answering(query), query.rows, 6, query.seen).items[0]
    weightiest = query.history.items.values[scorer.influence(query, listed).argmax(0)]
    assert (weightiest % BLOCKS == listed % BLOCKS).sum() >= 5


def test_the_fold_in_solves_its_ridge_regression(monkeypatch):
    monkeypatch.setattr(fold_in, "_TOLERANCE", 1e-6)
    users = torch.randn(USERS, 3, generator=torch.Generator().manual_seed(0))
    scorer = fold_in.with_fold_in({MAIN: Dot(users, torch.eye(3))}, DATA)[MAIN]
    x = torch.zeros(USERS, ITEMS).index_put_((DATA.user, DATA.item), torch.tensor(1.0))
    x = x / x.sum(1, keepdim=True).sqrt()
    q = torch.linalg.solve(x.T @ x + fold_in.RIDGE * torch.eye(ITEMS), x.T @ (users - users.mean(0)))
    q *= (users - users.mean(0)).norm() / (x @ q).norm()
    answered = scorer.answering(stranger(4, 9)).score(torch.tensor([0]))[0]
    assert_close(answered, users.mean(0) + (q[4] + q[9]) / 2**0.5, atol=1e-3, rtol=1e-3)
