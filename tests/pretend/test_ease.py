"""EASE's Gram matrix on a card, and the work that its forms share on a CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from pipeline.methods import ease
from pipeline.methods.backbones import neighbourhoods
from pipeline.methods.ease import MATRIX_CACHE
from pipeline.training.context import MAIN, FitContext
from tests.planted import ITEMS, USERS, checkerboard, clicks, fitted
from tests.pretend_device import pretend_device

DATA, VIEW = checkerboard()
MATRIX_BYTES = 4 * ITEMS**2


@pytest.fixture(autouse=True)
def empty_cache():
    MATRIX_CACHE.reset()


def spy_on(owner, name):
    """Return a context in which the calls of this function are recorded."""
    return patch.object(owner, name, wraps=getattr(owner, name))


def make_room_for(matrices, monkeypatch):
    """The cache gets an eighth of the memory."""
    cache_bytes = (matrices + 0.5) * MATRIX_BYTES
    monkeypatch.setenv("RECAUSE_MEMORY_GB", str(8 * cache_bytes / 1e9))


def assert_same_fit(first, second):
    assert first.chosen == second.chosen
    assert torch.equal(first.readings[MAIN].weights, second.readings[MAIN].weights)


@pytest.mark.parametrize("half_life", ["none", "2h"])
def test_on_a_card_the_gram_matrix_comes_from_dense_blocks_of_bounded_size(half_life, monkeypatch):
    monkeypatch.setattr(ease, "CELLS_AT_ONCE_ON_A_GPU", 7 * USERS)
    with spy_on(torch.sparse, "mm") as multiply, pretend_device():
        data, _ = checkerboard("cuda")
        gram = ease.gram_matrix(ease.click_matrix(data, half_life)).cpu()

    x = ease.click_matrix(DATA, half_life).to_dense()
    assert_close(gram, x.T @ x)
    blocks = [call.args[1] for call in multiply.call_args_list]
    assert {block.layout for block in blocks} == {torch.strided}
    assert max(block.numel() for block in blocks) == 7 * USERS


@pytest.mark.parametrize(("room", "grams", "inverses"), [(100, 0, 0), (6, 0, 1), (0, 1, 6)])
def test_the_rescaled_form_repeats_only_the_work_that_there_was_no_room_for(room, grams, inverses, monkeypatch):
    alone = fitted("ease-rescaled", DATA, VIEW)
    make_room_for(room, monkeypatch)
    fitted("ease", DATA, VIEW)
    assert len(MATRIX_CACHE) <= room

    equal_data, _ = checkerboard()
    with spy_on(ease, "gram_matrix") as gram_matrix, spy_on(torch.linalg, "cholesky") as cholesky:
        assert_same_fit(fitted("ease-rescaled", equal_data, VIEW), alone)
    assert gram_matrix.call_count == grams
    assert cholesky.call_count == inverses
    assert len(MATRIX_CACHE) == 0


def test_a_wide_log_shares_its_inverses_too():
    pairs = {(user, (user * step) % ITEMS) for user in range(10) for step in (1, 3, 7)}
    wide = clicks(pairs, users=10, items=ITEMS)
    context = FitContext(validator=lambda scorer: float(scorer.weights.sum()))
    with spy_on(ease, "gram_matrix") as gram_matrix, spy_on(torch.linalg, "cholesky") as cholesky:
        plain = ease.fit(wide, ease.EaseSettings(rescale=0.0), context)
        rescaled = ease.fit(wide, ease.EaseSettings(rescale=0.3), context)
    assert gram_matrix.call_count == 0
    assert cholesky.call_count == len(ease.RIDGES)
    assert torch.equal(plain.readings[MAIN].weights, rescaled.readings[MAIN].weights)


@pytest.mark.parametrize(
    ("data", "half_life", "half_life_before"),
    [
        pytest.param(DATA.on("like"), "none", "none", id="other clicks"),
        pytest.param(DATA, "1h", "2h", id="another half-life"),
        pytest.param(replace(DATA, time=DATA.time.flip(0)), "2h", "2h", id="other times"),
    ],
)
def test_nothing_is_shared_between_different_clicks(data, half_life, half_life_before):
    alone = fitted("ease-rescaled", data, VIEW, half_life=half_life)
    fitted("ease", DATA, VIEW, half_life=half_life_before)
    assert len(MATRIX_CACHE) > 0
    assert_same_fit(fitted("ease-rescaled", data, VIEW, half_life=half_life), alone)
    assert len(MATRIX_CACHE) == 0


def test_a_refit_and_a_fit_on_a_card_leave_nothing():
    fitted("ease", DATA)
    assert len(MATRIX_CACHE) == 0
    with pretend_device():
        data, view = checkerboard("cuda")
        fitted("ease", data, view)
    assert len(MATRIX_CACHE) == 0


def test_fits_in_two_threads_give_their_own_results_and_keep_to_one_bound(monkeypatch):
    names = ["ease", "ease", "ease-rescaled", "ease", "ease"]
    alone = {name: fitted(name, DATA, VIEW) for name in set(names)}
    make_room_for(3, monkeypatch)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(fitted, name, DATA, VIEW) for name in names]
    for name, future in zip(names, futures, strict=True):
        assert_same_fit(future.result(), alone[name])
    assert len(MATRIX_CACHE) <= 3


def test_the_sparse_forms_share_their_regressions():
    alone = fitted("ease-sparse-rescaled", DATA, VIEW)
    fitted("ease-sparse", DATA, VIEW)
    with (
        spy_on(neighbourhoods, "sparse_gram") as sparse_gram,
        spy_on(ease, "gram_matrix") as gram_matrix,
        spy_on(torch.linalg, "cholesky") as cholesky,
    ):
        assert_same_fit(fitted("ease-sparse-rescaled", DATA, VIEW), alone)
    sparse_gram.assert_not_called()
    gram_matrix.assert_not_called()
    cholesky.assert_not_called()
