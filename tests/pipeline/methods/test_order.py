"""The methods that read the order of a user's clicks: their formulas, against plain loops."""

from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm, pad
from torch.testing import assert_close

from pipeline.scoring.model import covisitation
from pipeline.scoring.model.covisitation import CovisitationCounter
from pipeline.scoring.model.history import History
from pipeline.scoring.model.query import Query
from pipeline.scoring.model.snapshot import InteractionSnapshot
from pipeline.scoring.rules.attention import attend
from pipeline.scoring.rules.covisit import Covisit
from pipeline.scoring.rules.repeat import Repeat
from tests.planted import checkerboard, model_of, shaken
from tests.studies import compare, visit_log, write_study

USERS = 6
ITEMS = 9
# Pairs are added up in a dense block if the catalogue is small, and by sorting if few of its items are clicked.
MOSTLY_UNCLICKED = 100_000
SHRINKAGE = 10
DIM = 16


class Click(NamedTuple):
    user: int
    item: int
    moment: int
    session: int = 1
    like: int = 0


def history_of(clicks):
    user, item, moment, session, like = torch.tensor(clicks).T.contiguous()
    marks = torch.stack([like, like], 1) > 0
    return History.from_clicks(user, item, moment, marks, USERS, timed=True, sessions=session)


def query_of(history, items=ITEMS):
    """Return a query for every user, in a study that lists repeats."""
    nothing_seen = history.filter_clicks(history.moments < 0).items
    clicks = history.items.values.bincount(minlength=items)
    snapshot = InteractionSnapshot(history, nothing_seen, clicks, exclude="none")
    return Query.from_snapshot(snapshot, torch.arange(USERS))


def random_clicks(seed):
    lowest = Click(user=0, item=0, moment=0, session=1, like=0)
    past_highest = Click(user=USERS, item=ITEMS, moment=12, session=3, like=2)
    rows = np.random.default_rng(seed).integers(lowest, past_highest, (90, 5))
    return [Click._make(row) for row in rows.tolist()]


def are_counted_together(a, b, counting):
    return a.user == b.user and (a.session == b.session or not counting.in_sessions)


def matrix_by_hand(clicks, counting):
    """Return the co-visitation counts, each row divided by its sum and the shrinkage."""
    counts = np.zeros((ITEMS, ITEMS))
    newest = max(click.moment for click in clicks)
    for a, b in permutations(clicks, 2):
        if not are_counted_together(a, b, counting):
            continue
        moments = [click.moment for click in clicks if are_counted_together(a, click, counting)]
        earlier, later = sorted([a.moment, b.moment])
        distance = 1 + sum(earlier < moment < later for moment in moments)
        if counting.window and distance > counting.window:
            continue

        weight = distance**-0.5 if counting.window else len(moments) ** -0.5
        if b.moment < a.moment:
            weight *= counting.backward
        if counting.half_life:
            weight *= 2 ** ((b.moment - newest) / counting.half_life)
        counts[a.item, b.item] += weight
    return torch.tensor(counts / (counts.sum(1, keepdims=True) + SHRINKAGE)).float()


def counts_by_hand(clicks, matrix, decay):
    counts = torch.zeros(USERS, ITEMS)
    for click in clicks:
        moments = {other.moment for other in clicks if other.user == click.user}
        later_moments = sum(moment > click.moment for moment in moments)
        counts[click.user] += decay**later_moments * matrix[click.item]
    return counts


@pytest.mark.parametrize(
    "counting",
    [
        CovisitationCounter(window=3, backward=0.7, half_life=None, in_sessions=False),
        CovisitationCounter(window=1, backward=0.0, half_life=4.0, in_sessions=True),
        CovisitationCounter(window=0, backward=1.0, half_life=2.0, in_sessions=False),
        CovisitationCounter(window=0, backward=0.5, half_life=None, in_sessions=True),
    ],
)
@pytest.mark.parametrize(("seed", "items"), [(0, MOSTLY_UNCLICKED), (1, ITEMS)])
def test_covisit_counts_and_scores_as_its_formula_says(counting, seed, items):
    clicks = random_clicks(seed)
    history = history_of(clicks)
    query = query_of(history, items)
    matrix = matrix_by_hand(clicks, counting)
    one_hop = counts_by_hand(clicks, matrix, decay=0.7)
    two_hops = one_hop + 0.5 * one_hop @ matrix
    unclicked_columns = (0, items - ITEMS)

    scorer = Covisit.from_history(history, items, counting, decay=0.7)
    assert_close(scorer.counts(query), pad(one_hop, unclicked_columns))

    hopping = Covisit.from_history(history, items, counting, decay=0.7, second_hop=0.5)
    assert_close(hopping.counts(query), pad(two_hops, unclicked_columns))


@pytest.mark.parametrize(("seed", "items"), [(2, MOSTLY_UNCLICKED), (102, ITEMS)])
def test_covisit_keeps_each_rows_largest_entries(seed, items, monkeypatch):
    monkeypatch.setattr(covisitation, "MAX_COVISITS_PER_ITEM", 3)
    clicks = random_clicks(seed)
    counting = CovisitationCounter(window=3, backward=0.7, half_life=5.0, in_sessions=False)
    largest_entries = matrix_by_hand(clicks, counting).topk(3).values

    matrix = counting.count(history_of(clicks), items)

    assert_close(matrix.weights, largest_entries.flatten())


def test_a_robots_basket_costs_no_more_pairs_than_a_few_hundred_for_each_click(monkeypatch):
    """No two pairs have the same items and no entry is dropped, so the matrix has an entry for each pair."""
    basket_size = 5000
    monkeypatch.setattr(covisitation, "MAX_COVISITS_PER_ITEM", basket_size)
    history = history_of([Click(user=0, item=item, moment=5) for item in range(basket_size)])

    matrix = CovisitationCounter(window=0, backward=1.0, half_life=None, in_sessions=True).count(history, basket_size)

    # Each click is also paired with itself, which makes no entry.
    assert len(matrix.weights) + basket_size <= 201 * basket_size


def test_a_refresh_gives_covisit_a_new_item_at_once():
    counting = CovisitationCounter(window=10, backward=0.7, half_life=1.0, in_sessions=False)
    scorer = Covisit.from_history(history_of(random_clicks(0)), ITEMS, counting)

    # Five users go from item 2 to the new item, and the sixth has just clicked item 2.
    new_item = ITEMS
    clicks = [Click(user=5, item=2, moment=60)]
    for user in range(5):
        clicks += [Click(user, item=2, moment=52), Click(user, new_item, moment=59)]
    today = query_of(history_of(clicks), ITEMS + 1)

    assert scorer.recounted(today.snapshot).score(today)[5].argmax() == new_item


def test_repeat_ages_by_time_or_by_sessions_and_fills_the_list():
    clicks = [
        Click(user=0, item=1, moment=0, session=7),
        Click(user=0, item=1, moment=1, session=7, like=1),
        Click(user=0, item=2, moment=2, session=8),
        Click(user=0, item=3, moment=4, session=8),
    ]
    query = query_of(history_of(clicks))
    without_sessions = replace(query, history=replace(query.history, sessions=None))
    fill = torch.arange(ITEMS) / 1e4
    by_time = Repeat(fill, half_life=1.0, by_time=True)
    by_visits = Repeat(fill, half_life=1.0, by_time=False)
    favouring_likes = replace(by_visits, like_weight=4.0)

    assert by_time.counts(query)[0, :4].tolist() == [0, 1 / 16 + 1 / 8, 1 / 4, 1]
    assert favouring_likes.counts(query)[0, :4].tolist() == [0, 2.5, 1, 1]
    assert by_visits.counts(without_sessions)[0, :4].tolist() == [0, 1 / 8 + 1 / 4, 1 / 2, 1]
    assert by_time.score(query)[0].topk(5).indices.tolist() == [3, 2, 1, 8, 7]


def torch_layers_with(arrays, blocks, heads):
    """Return torch's own layers with these weights. A layer's first 8 parameters are those of its linear maps."""
    remaining = list(arrays)
    layers = []
    for _ in range(blocks):
        layer = torch.nn.TransformerEncoderLayer(DIM, heads, dim_feedforward=DIM, dropout=0.0, norm_first=True)
        for parameter in list(layer.parameters())[:8]:
            parameter.data = remaining.pop(0)
        layers.append(layer)
    return layers


def encode_one_sequence(layers, states):
    mask = torch.nn.Transformer.generate_square_subsequent_mask(len(states))
    for layer in layers:
        states = layer(states, mask)
    return layer_norm(states, [DIM])


@pytest.mark.parametrize(("blocks", "heads"), [(1, 1), (2, 4)])
def test_sasrecs_blocks_of_attention_are_torchs_own_layer_on_each_sequence(blocks, heads):
    data, _ = checkerboard()
    model = shaken(model_of("sasrec", data, blocks=blocks, heads=heads))
    lengths = [3, 5, 1, 5, 4]
    inputs = torch.randn(sum(lengths), DIM, generator=torch.Generator().manual_seed(0))
    place = torch.cat([torch.arange(length) for length in lengths])
    layers = torch_layers_with(model.arrays, blocks, heads)
    expected = torch.cat([encode_one_sequence(layers, sequence) for sequence in inputs.split(lengths)])

    states = attend(inputs, place, max(lengths), heads, model.arrays)

    assert_close(states, expected, atol=1e-4, rtol=1e-4)


def test_sasrec_trains_on_every_click_that_has_a_next_once():
    data, _ = checkerboard()
    model = model_of("sasrec", data, length=3)

    batch = model.batch(model.examples, torch.Generator().manual_seed(0))

    assert len(batch.targets) == len(data.item) - data.users
    assert int(batch.place.max()) == 2
    continues_a_sequence = batch.place[1:] > 0
    assert torch.equal(batch.items[1:][continues_a_sequence], batch.targets[:-1][continues_a_sequence])


def test_on_visits_the_methods_that_read_order_find_the_next_click(tmp_path):
    log = {"user": None, "session": "visit", "time": "time"}
    evaluation = {"objective": "next/hit@1", "exclude": "none"}
    methods = {
        "popularity": {},
        "covisit": {},
        "sasrec": {"epochs": 12},
        "two-tower": {"epochs": 12, "dim": 32},
        "flat": {"epochs": 12, "dim": 32, "method": "two-tower", "recency": 1},
    }
    study = write_study(tmp_path, log, split={"holdout": "time"}, evaluation=evaluation, methods=methods)
    visit_log().write_csv(tmp_path / "log.csv")

    outcome, _ = compare(study)

    results = outcome.test
    # The best possible is 0.8.
    assert results["covisit"].value("next", "hit@1") > 0.7
    assert results["sasrec"].value("next", "hit@1") > 0.7
    assert results["popularity"].value("next", "hit@1") < 0.1
    assert results["two-tower"].value("next", "hit@5") > results["flat"].value("next", "hit@5")
