"""EASE's Gram matrix on a card, and the work that its forms share on a CPU."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from pipeline.methods import ease
from pipeline.training.context import MAIN, FitContext
from tests.planted import ITEMS, USERS, checkerboard, clicks, fitted
from tests.pretend_device import pretend_device

DATA, VIEW = checkerboard()
MATRIX_BYTES = 4 * ITEMS**2


@pytest.mark.parametrize("half_life", ["none", "2h"])
def test_on_a_card_the_gram_matrix_comes_from_dense_blocks_of_bounded_size(half_life, monkeypatch):
    multiply, blocks = torch.sparse.mm, []
    monkeypatch.setattr(ease, "_CELLS_AT_ONCE_ON_A_CARD", 7 * USERS)
    monkeypatch.setattr(torch.sparse, "mm", lambda left, right: blocks.append(right) or multiply(left, right))
    with pretend_device():
        gram = ease._gram(ease.weighted_clicks(checkerboard("cuda")[0], half_life)).cpu()
    x = ease.weighted_clicks(DATA, half_life).to_dense()
    assert_close(gram, x.T @ x)
    assert {block.layout for block in blocks} == {torch.strided}
    assert max(block.numel() for block in blocks) == 7 * USERS


@pytest.fixture
def work(monkeypatch):
    """Counts the Gram matrices and the factorisations, starting with nothing left by an earlier fit."""
    counts = Counter()
    monkeypatch.setattr(ease, "_left", {})
    for name in ("_gram", "_ridged"):
        real = getattr(ease, name)
        monkeypatch.setattr(ease, name, lambda *given, name=name, real=real: counts.update([name]) or real(*given))
    return counts


def assert_same(first, second):
    assert first.chosen == second.chosen
    assert torch.equal(first.readings[MAIN].weights, second.readings[MAIN].weights)


@pytest.mark.parametrize(("room", "grams", "inverses"), [(100, 0, 0), (6, 0, 1), (0, 1, 6)])
def test_the_rescaled_form_repeats_only_the_work_that_there_was_no_room_for(room, grams, inverses, work, monkeypatch):
    alone = fitted("ease-rescaled", DATA, VIEW)
    monkeypatch.setenv("RECAUSE_MEMORY_GB", str((room + 0.5) * 8 * MATRIX_BYTES / 1e9))
    fitted("ease", DATA, VIEW)
    assert len(ease._left) <= room
    work.clear()
    assert_same(fitted("ease-rescaled", checkerboard()[0], VIEW), alone)
    assert (work["_gram"], work["_ridged"]) == (grams, inverses)
    assert not ease._left


def test_a_wide_log_shares_its_inverses_too(work):
    wide = clicks({(user, (user * step) % ITEMS) for user in range(10) for step in (1, 3, 7)}, 10, ITEMS)
    context = FitContext(validator=lambda scorer: float(scorer.weights.sum()))
    fits = [ease.fit(wide, ease.EaseSettings(rescale=rescale), context) for rescale in (0.0, 0.3)]
    assert work == {"_ridged": len(ease.RIDGES)}
    assert torch.equal(*(each.readings[MAIN].weights for each in fits))


@pytest.mark.parametrize(
    ("data", "half_life"),
    [(DATA.on("like"), "none"), (DATA, "1h"), (replace(DATA, time=DATA.time.flip(0)), "2h")],
    ids=["other clicks", "another half-life", "other times"],
)
@pytest.mark.usefixtures("work")
def test_nothing_is_shared_between_different_clicks(data, half_life):
    alone = fitted("ease-rescaled", data, VIEW, half_life=half_life)
    fitted("ease", DATA, VIEW, half_life="none" if half_life == "none" else "2h")
    assert ease._left
    assert_same(fitted("ease-rescaled", data, VIEW, half_life=half_life), alone)
    assert not ease._left


@pytest.mark.usefixtures("work")
def test_a_refit_and_a_fit_on_a_card_leave_nothing():
    fitted("ease", DATA)
    assert not ease._left
    with pretend_device():
        fitted("ease", *checkerboard("cuda"))
    assert not ease._left


def test_the_sparse_forms_share_their_regressions(work, monkeypatch):
    from pipeline.methods.backbones import neighbourhoods

    alone, real = fitted("ease-sparse-rescaled", DATA, VIEW), neighbourhoods.sparse_gram
    monkeypatch.setattr(neighbourhoods, "sparse_gram", lambda *given: work.update(["sparse"]) or real(*given))
    fitted("ease-sparse", DATA, VIEW)
    work.clear()
    assert_same(fitted("ease-sparse-rescaled", DATA, VIEW), alone)
    assert not work
