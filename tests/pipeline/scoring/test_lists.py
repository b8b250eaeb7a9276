"""From scores to lists: their order, ties, what is left out, and a blend's standardising."""

import pytest
import torch
from torch.testing import assert_close

from pipeline.metrics.evaluator import Evaluator
from pipeline.metrics.validator import Validator, column_means
from pipeline.metrics.views import View
from pipeline.scoring.lists import ranking
from pipeline.scoring.lists.ranking import CandidateSet, rank, top_k
from pipeline.scoring.lists.row_scan import scan_rows
from pipeline.scoring.model.hashing import hash_pairs
from pipeline.scoring.model.query import Query
from pipeline.scoring.model.ragged import PADDING, Ragged
from pipeline.scoring.rules.blend import Blend
from pipeline.scoring.rules.linear import Dot, ItemScores
from pipeline.scoring.rules.popularity import ItemValues, Popularity
from tests.planted import checkerboard, empty_snapshot, training_query

DATA, VIEW = checkerboard()


def random_dot(users, items):
    generator = torch.Generator().manual_seed(0)
    user_vectors = torch.randn(users, 5, generator=generator)
    item_vectors = torch.randn(items, 5, generator=generator)
    return Dot(user_vectors, item_vectors)


def one_query(items):
    return Query.from_snapshot(empty_snapshot(items), torch.tensor([0]))


@pytest.mark.parametrize("k", [1, 21, 32, 33, 100])
def test_the_compiled_scan_finds_the_best_scores_of_any_kind_of_row(k):
    scores = torch.randn(6, 1003, generator=torch.Generator().manual_seed(0))
    scores[1] = scores[1].sort().values
    scores[2] = scores[2].round()
    scores[3] = -torch.inf
    scores[4, 5:] = -torch.inf
    scores[5, :-5] = -torch.inf

    values, columns = scan_rows(scores, k)

    assert torch.equal(values, scores.topk(k).values)
    assert torch.equal(values, scores.gather(1, columns))
    assert all(len(row.unique()) == k for row in columns)


@pytest.mark.parametrize("column", [0, 2500, 4999])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_large_chunk_with_one_score_that_is_not_finite_is_refused(fault, column):
    scores = torch.randn(250, 5000, generator=torch.Generator().manual_seed(0))
    scores[17, column] = fault
    with pytest.raises(FloatingPointError):
        top_k(scores, torch.arange(250), 20)


@pytest.mark.parametrize("coarse", [False, True], ids=["distinct", "many ties"])
def test_a_large_chunk_gets_the_lists_of_small_ones(coarse):
    scores = torch.randn(250, 5000, generator=torch.Generator().manual_seed(0))
    if coarse:
        scores = scores.round()
    users = torch.arange(250)
    by_batch = [top_k(scores[batch], batch, 20).items for batch in users.split(25)]
    assert torch.equal(top_k(scores, users, 20).items, torch.cat(by_batch))


@pytest.mark.parametrize("items", [7, 100, 5003])
@pytest.mark.parametrize("coarse", [False, True], ids=["distinct", "many ties"])
def test_top_k_is_the_head_of_a_full_sort(items, coarse):
    users = torch.arange(30)
    scores = random_dot(30, items).score(Query.from_snapshot(empty_snapshot(items), users))
    if coarse:
        scores = scores.round()

    top = top_k(scores, users, 20)

    assert torch.equal(top.scores, scores.sort(descending=True).values[:, :20])
    assert torch.equal(top.items, top_k(scores, users, items).items[:, :20])


@pytest.mark.parametrize("levels", [1, 5, 300, 5000])
def test_a_tie_of_any_length_falls_as_it_does_in_a_full_sort(levels):
    users = torch.arange(60)
    scores = torch.randint(levels, (60, 9000), generator=torch.Generator().manual_seed(0)).float()
    scores[0, 10:] = -torch.inf

    full_sort = top_k(scores, users, 9000)

    assert torch.equal(top_k(scores, users, 20).items, full_sort.items[:, :20])


@pytest.mark.parametrize("k", [20, 5000])
@pytest.mark.parametrize("has_candidates", [False, True])
def test_a_wide_rows_ties_fall_in_the_order_of_their_hashes(k, has_candidates):
    width = 20_000
    generator = torch.Generator().manual_seed(0)
    users = torch.tensor([PADDING, 0, 12_345])
    scores = torch.randint(-1, 2, (3, width), generator=generator).float()
    scores[1, 100:] = -torch.inf
    scores[2, :10] = torch.arange(10.0) - 3
    items = torch.randperm(width, generator=generator) if has_candidates else torch.arange(width)
    by_hash = hash_pairs(users[:, None], items).argsort(1)
    columns = by_hash.gather(1, scores.gather(1, by_hash).argsort(dim=1, descending=True, stable=True))[:, :k]
    expected = items[columns].masked_fill(scores.gather(1, columns) == -torch.inf, PADDING)

    assert torch.equal(top_k(scores, users, k, items.expand(3, -1) if has_candidates else None).items, expected)


def recall_by_brute_force(scorer, user, k):
    users = torch.tensor([user])
    seen = set(DATA.seen.take(users).values.tolist())
    relevant = set(VIEW.relevant.take(users).values.tolist())
    scores = scorer.score(Query.from_snapshot(VIEW.snapshot, users))[0]
    unseen = [item for item in scores.argsort(descending=True).tolist() if item not in seen]
    return len(relevant.intersection(unseen[:k])) / len(relevant)


@pytest.mark.parametrize("queries", [1, 7, 1000])
def test_any_chunk_size_gives_the_figures_of_a_brute_force_ranking(queries, monkeypatch):
    monkeypatch.setattr(ranking, "CHUNK_CELLS", 1)
    monkeypatch.setattr(ranking, "MIN_QUERIES", queries)
    scorer = random_dot(DATA.users, DATA.items)
    recalls = [recall_by_brute_force(scorer, user, 10) for user in VIEW.queries.tolist()]

    figures = Evaluator([10], 10, DATA.popularity).measure(scorer, {"natural": VIEW})["natural"]

    assert figures.per_user["recall@10"].tolist() == pytest.approx(recalls)
    assert Validator(VIEW, "recall@10")(scorer) == pytest.approx(sum(recalls) / len(recalls))


@pytest.mark.parametrize("relevant_item", [0, 50, 99])
@pytest.mark.parametrize("has_slates", [False, True])
def test_equal_scores_do_no_better_than_chance_wherever_the_item_stands(relevant_item, has_slates):
    users = torch.arange(3000)
    relevant = Ragged.from_pairs(users, torch.full_like(users, relevant_item), 3000)
    slates = None
    if has_slates:
        slates = Ragged.from_pairs(users.repeat_interleave(100), torch.arange(100).repeat(3000), 3000)
    view = View(empty_snapshot(100), users, users, relevant, slates)
    scorer = ItemScores(torch.zeros(100))

    assert Validator(view, "hit@10")(scorer) == pytest.approx(0.1, abs=0.02)
    if has_slates:
        assert Validator(view, "auc")(scorer) == 0.5


def test_seen_items_and_padding_are_never_listed():
    scorer = ItemScores(torch.tensor([4.0, 3.0, 2.0, 1.0]))
    query = one_query(items=4)
    seen = Ragged.from_pairs(torch.tensor([0, 0]), torch.tensor([0, 2]), 1)

    catalogue = CandidateSet(4, excluded=seen)
    assert rank(scorer, query, 3, catalogue).items.tolist() == [[1, 3, PADDING]]

    slate = CandidateSet(4, given=torch.tensor([[PADDING, 3, 0]]), excluded=seen)
    assert rank(scorer, query, 2, slate).items.tolist() == [[3, PADDING]]


@pytest.mark.parametrize("items", [4, 5000])
@pytest.mark.parametrize("bad_score", [torch.nan, torch.inf])
@pytest.mark.parametrize("k", [2, 5000])
def test_scores_that_are_not_finite_raise(items, bad_score, k):
    scores = torch.arange(float(items))
    scores[1] = bad_score
    with pytest.raises(FloatingPointError):
        rank(ItemScores(scores), one_query(items), k)


def standardised_by_hand(scorer, query):
    scores = scorer.score(query)[0]
    is_unseen = ~torch.isin(torch.arange(len(scores)), query.seen.values)
    unseen_scores = scores[is_unseen]
    return (scores - unseen_scores.mean()) / unseen_scores.std(correction=0)


def test_a_blend_standardises_each_member_over_the_unseen_catalogue():
    dot = random_dot(DATA.users, DATA.items)
    popularity = Popularity.from_clicks(DATA.popularity)
    blend = Blend((dot, popularity), names=("a", "b"), weights=(2.0, -0.5))
    query = training_query(DATA, [3])

    scores = blend.score(query)

    assert_close(scores[0], 2 * standardised_by_hand(dot, query) - 0.5 * standardised_by_hand(popularity, query))
    assert_close(blend.score(query, torch.tensor([[5, 1]])), scores[:, [5, 1]])
    assert_close(sum(blend.explain(query).values()), scores)
    validator = Validator(VIEW, "ndcg@10")
    assert column_means(validator.measure_blends(blend.members, [blend.weights])) == [pytest.approx(validator(blend))]


@pytest.mark.parametrize("rule", [ItemScores, ItemValues])
def test_a_member_with_equal_scores_adds_nothing_to_a_blend(rule):
    flat = rule(torch.full((DATA.items,), 0.1))
    blend = Blend((flat,), names=("flat",), weights=(1.0,))
    assert not blend.score(training_query(DATA)).any()
