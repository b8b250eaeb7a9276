"""What every registered method must do. A new method joins by being in the registry."""

from functools import cache

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from pipeline.config.errors import FitError
from pipeline.methods.registry import BUILT_IN
from pipeline.metrics.validator import Validator
from pipeline.scoring.model.ragged import PADDING
from pipeline.scoring.model.scorer import Variants
from pipeline.training.context import MAIN, FitContext
from pipeline.training.optimiser import RowAdam
from tests.planted import (
    BLOCKS,
    BY_GRADIENT,
    IMPERSONAL,
    ITEMS,
    USERS,
    batch_of,
    checkerboard,
    fitted,
    model_of,
    training_query,
)

DATA, VIEW = checkerboard()
EVERYONE = training_query(DATA)

# The calls that make a GPU stop and report to the host.
CALLS_THAT_READ_A_VALUE = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"}
CALLS_THAT_COUNT = {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount", "coalesce"}


@cache
def brief_fit(name):
    """Return a fit of two epochs, which several tests share."""
    return fitted(name, DATA, epochs=2)


def scores_of(fit):
    return fit.readings[MAIN].score(EVERYONE)


@pytest.mark.parametrize("name", BUILT_IN)
def test_recovers_the_planted_pattern(name):
    scorer = fitted(name, DATA, VIEW, epochs=25).readings[MAIN]
    recall = Validator(VIEW, "recall@8")(scorer)
    if name in IMPERSONAL:
        # Chance is about 0.2.
        assert recall < 0.4
    else:
        assert recall > 0.85


@pytest.mark.parametrize("name", BUILT_IN)
def test_repeats_under_a_seed_and_only_under_it(name):
    first = scores_of(brief_fit(name))
    same_seed = scores_of(fitted(name, DATA, epochs=2))
    other_seed = scores_of(fitted(name, DATA, context=FitContext(seed=1), epochs=2))
    assert torch.equal(first, same_seed)
    seed_matters = not torch.equal(first, other_seed)
    assert seed_matters == BUILT_IN[name].seeded


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_variant_scores_the_same_after_saving(name, tmp_path):
    scorers = brief_fit(name).readings
    assert MAIN in scorers
    for variant in BUILT_IN[name].readings:
        assert variant.suffix in scorers

    Variants(tuple(scorers), tuple(scorers.values())).save(tmp_path, "fit")
    loaded = Variants.load(tmp_path, "fit").scorers
    for before, after in zip(scorers.values(), loaded, strict=True):
        assert not before.score(EVERYONE).requires_grad
        assert_close(after.score(EVERYONE), before.score(EVERYONE))


@pytest.mark.parametrize("name", BUILT_IN)
def test_candidates_score_as_the_catalogue_does_in_any_order(name):
    order = torch.randperm(ITEMS, generator=torch.Generator().manual_seed(0))
    candidates = torch.cat([order, torch.full((3,), PADDING)]).expand(USERS, -1)
    scorer = brief_fit(name).readings[MAIN]
    as_candidates = scorer.score(EVERYONE, candidates)[:, :ITEMS]
    as_catalogue = scorer.score(EVERYONE)[:, order]
    assert_close(as_candidates, as_catalogue, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_refit_repeats_the_fit_from_what_it_chose(name):
    fit = fitted(name, DATA, VIEW, epochs=3)
    refit = fitted(name, DATA, **fit.chosen)
    assert_close(scores_of(refit), scores_of(fit))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_sparse_tensor_passes_torchs_checks(name):
    with torch.sparse.check_sparse_tensor_invariants():
        assert fitted(name, DATA, epochs=1).readings[MAIN].is_finite()


@pytest.mark.parametrize("name", BUILT_IN)
def test_makes_no_tensor_on_the_default_device(name):
    with torch.device("meta"):
        data, view = checkerboard("cpu")
        for scorer in fitted(name, data, view, epochs=1).readings.values():
            assert 0 <= Validator(view, "ndcg@5")(scorer) <= 1


class NoWaiting(TorchFunctionMode):
    """Fails on any call that would make the host wait for a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        assert name not in CALLS_THAT_READ_A_VALUE | CALLS_THAT_COUNT, f"{name} waits for the device"
        if name in ("__getitem__", "__setitem__"):
            keys = args[1] if isinstance(args[1], tuple) else (args[1],)
            for key in keys:
                is_mask = isinstance(key, torch.Tensor) and key.dtype == torch.bool
                assert not is_mask, "indexing by a mask waits for the device"
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", BY_GRADIENT)
def test_a_step_never_waits_for_the_device(name, monkeypatch):
    # A GPU has no compiled loops.
    monkeypatch.setattr("pipeline.training.batch.can_compile", lambda _device: False)
    model = model_of(name, DATA)
    optimiser = RowAdam(model.named_parameters(), 0.01, never_wait=True)
    before = [parameter.clone() for parameter in model.parameters()]
    with NoWaiting():
        model.loss(batch_of(model)).backward()
        optimiser.step()
    assert any(not torch.equal(old, new) for old, new in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize("name", BY_GRADIENT)
def test_a_wild_learning_rate_gives_finite_scores_or_a_named_failure(name):
    try:
        fit = fitted(name, DATA, VIEW, epochs=3, learning_rate=1e6)
    except (FitError, FloatingPointError) as error:
        assert "not finite" in str(error)  # noqa: PT017 (either ending is right)
    else:
        assert scores_of(fit).isfinite().all()


@pytest.mark.parametrize("name", [name for name, method in BUILT_IN.items() if method.needs])
def test_a_feature_row_of_zeros_stays_finite(name):
    data, _ = checkerboard()
    for feature in data.features.values():
        feature.vectors[:3] = 0
        feature.present[:3] = False
    assert scores_of(fitted(name, data, epochs=2)).isfinite().all()


@pytest.mark.parametrize(
    "name", ["vbpr", "dvbpr", "causalrec", "mmgcn-frozen", "cr", "hcr", "cwmi", "content", "two-tower", "sasrec"]
)
def test_an_item_without_clicks_is_scored_from_its_media(name):
    new_item_of_each_block = torch.arange(ITEMS - BLOCKS, ITEMS).expand(USERS, -1)
    scorer = fitted(name, DATA, epochs=12).readings[MAIN]
    favourite_blocks = scorer.score(EVERYONE, new_item_of_each_block).argmax(1)
    is_right = favourite_blocks == EVERYONE.users % BLOCKS
    assert is_right.float().mean() > 0.7


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_search_space_holds_only_valid_settings(name):
    method = BUILT_IN[name]
    for key, values in method.space.items():
        for value in values:
            settings = method.settings(**{**method.preset, key: value})
            assert getattr(settings, key) == value
