import pytest
import torch
from torch.nn.functional import normalize

from pipeline.config.errors import FitError
from pipeline.methods.backbones.softmax import LogSumExp
from tests.planted import batch_of, checkerboard, clicks, fitted, model_of, shaken

DATA, VIEW = checkerboard()


def dealt(batch):
    """Each user's history and targets."""
    for row in range(len(batch.starts)):
        yield [batch.items[(batch.row == row) & side].tolist() for side in (batch.in_history, ~batch.in_history)]


def test_an_epoch_deals_each_users_clicks_into_a_history_and_targets():
    batches = model_of("two-tower", DATA).batches(torch.Generator().manual_seed(0))
    users = [each for _, batch in batches for each in dealt(batch)]
    assert all(history and targets for history, targets in users)
    clicked = (DATA.item[DATA.user == user].tolist() for user in range(DATA.users))
    assert sorted(sorted(history + targets) for history, targets in users) == sorted(clicked)
    assert sum(len(history) for history, _ in users) / len(DATA.item) == pytest.approx(0.6, abs=0.06)


def test_the_loss_is_a_softmax_over_the_known_items_outside_the_history_with_popularity_as_an_offset():
    m = shaken(model_of("two-tower", DATA, temperature=0.3)).requires_grad_(False)
    batch, v, terms = batch_of(m), normalize(m.own + m.features @ m.project), []
    for history, targets in dealt(batch):
        logits = v @ normalize(m.e[history].sum(0), dim=0) / 0.3 + DATA.popularity.log1p()
        logits[history] = -torch.inf
        terms += (-logits.masked_fill(DATA.popularity == 0, -torch.inf).log_softmax(0)[targets]).tolist()
    assert float(m.loss(batch)) == pytest.approx(sum(terms) / len(terms), rel=1e-4)


def test_the_softmaxs_own_gradient_is_right():
    u, v = torch.randn(2, 5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    offset, cells = u.new_tensor([0, 1, -torch.inf, 2, 0]), (torch.tensor([0, 1]), torch.tensor([1, 3]))
    assert torch.autograd.gradcheck(LogSumExp.apply, (u, v, offset, cells, u.new_tensor([-torch.inf, 0])))


def test_the_sampled_softmax_estimates_the_whole_one_and_learns():
    m = shaken(model_of("two-tower", DATA, temperature=0.3, negatives=10)).requires_grad_(False)
    random = torch.Generator().manual_seed(0)
    sampled = torch.cat([m.batch(m.examples[:1], random).sampled for _ in range(2000)])
    batch = batch_of(m)
    # Only the whole softmax leaves the history out, so here it is made of new items, which are in neither.
    batch = batch._replace(items=torch.where(batch.in_history, DATA.items - 1 - batch.row % 4, batch.items))
    whole, estimate = (float(m.loss(batch._replace(sampled=items))) for items in (None, sampled))
    assert estimate == pytest.approx(whole, abs=0.01)
    assert max(fitted("two-tower", DATA, VIEW, negatives=10, batch_size=3, epochs=10).curves["validation"]) > 0.7


def test_a_log_of_single_clicks_is_refused():
    with pytest.raises(FitError, match="no user has two training clicks"):
        fitted("two-tower", clicks([(0, 1), (1, 2)], 2, 3))
