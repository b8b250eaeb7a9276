"""`two-tower`: how it deals clicks into a history and targets, and its whole and sampled softmax."""

import pytest
import torch
from torch.nn.functional import normalize

from pipeline.config.errors import FitError
from pipeline.methods.backbones.softmax import LogSumExp
from tests.planted import BLOCKS, batch_of, checkerboard, clicks, fitted, model_of, shaken

DATA, VIEW = checkerboard()
TEMPERATURE = 0.3


def histories_and_targets(batch):
    """Yield the items of each user's history, and those of their targets."""
    for row in range(len(batch.starts)):
        is_users = batch.rows == row
        history = batch.items[is_users & batch.in_history]
        targets = batch.items[is_users & ~batch.in_history]
        yield history.tolist(), targets.tolist()


def shaken_model(**changes):
    model = model_of("two-tower", DATA, temperature=TEMPERATURE, **changes)
    return shaken(model).requires_grad_(False)


def test_an_epoch_deals_each_users_clicks_into_a_history_and_targets():
    dealt = []
    clicks_in_histories = 0
    for _, batch in model_of("two-tower", DATA).batches(torch.Generator().manual_seed(0)):
        for history, targets in histories_and_targets(batch):
            assert history
            assert targets
            dealt.append(sorted(history + targets))
            clicks_in_histories += len(history)

    clicked = [DATA.item[DATA.user == user].tolist() for user in range(DATA.users)]
    assert sorted(dealt) == sorted(clicked)
    assert clicks_in_histories / len(DATA.item) == pytest.approx(0.6, abs=0.06)


def test_the_loss_is_a_softmax_over_the_known_items_outside_the_history_with_popularity_as_an_offset():
    model = shaken_model()
    batch = batch_of(model)
    v = normalize(model.own + model.features @ model.project)
    losses = []
    for history, targets in histories_and_targets(batch):
        u = normalize(model.e[history].sum(0), dim=0)
        logits = v @ u / TEMPERATURE + DATA.popularity.log1p()
        logits[history] = -torch.inf
        logits[DATA.popularity == 0] = -torch.inf
        losses += (-logits.log_softmax(0)[targets]).tolist()
    assert float(model.loss(batch)) == pytest.approx(sum(losses) / len(losses), rel=1e-4)


def test_the_softmaxs_own_gradient_is_right():
    u, v = torch.randn(2, 5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    offset = u.new_tensor([0, 1, -torch.inf, 2, 0])
    cells = (torch.tensor([0, 1]), torch.tensor([1, 3]))
    extra = u.new_tensor([-torch.inf, 0])
    assert torch.autograd.gradcheck(LogSumExp.apply, (u, v, offset, cells, extra))


def test_the_softmax_in_bfloat16_is_close_to_the_exact_one(monkeypatch):
    vectors = torch.randn(2, 200, 32, generator=torch.Generator().manual_seed(0))
    u = (normalize(vectors[0]) / 0.1).requires_grad_()
    v = normalize(vectors[1]).requires_grad_()
    offset = torch.arange(200).log1p()
    cells = (torch.arange(200), torch.arange(200))
    left_out = torch.full((200,), -torch.inf)

    def sums_and_gradients(*, in_bfloat16):
        monkeypatch.setattr("pipeline.methods.backbones.softmax.is_faster_in_bfloat16", lambda *_: in_bfloat16)
        sums = LogSumExp.apply(u, v, offset, cells, left_out)
        return sums.detach(), *torch.autograd.grad(sums.sum(), (u, v))

    for rounded, exact in zip(sums_and_gradients(in_bfloat16=True), sums_and_gradients(in_bfloat16=False), strict=True):
        assert rounded.dtype == torch.float32
        assert 0 < (rounded - exact).norm() < 0.03 * exact.norm()


def test_the_sampled_softmax_estimates_the_whole_one():
    model = shaken_model(negatives=10)
    generator = torch.Generator().manual_seed(0)
    large_sample = torch.cat([model.batch(model.examples[:1], generator).sampled for _ in range(2000)])

    # Only the whole softmax leaves the history out, so here it is made of new items, which are in neither.
    batch = batch_of(model)
    new_items = DATA.items - 1 - batch.rows % BLOCKS
    batch = batch._replace(items=torch.where(batch.in_history, new_items, batch.items))

    whole = float(model.loss(batch._replace(sampled=None)))
    estimate = float(model.loss(batch._replace(sampled=large_sample)))
    assert estimate == pytest.approx(whole, abs=0.01)


def test_the_sampled_softmax_learns():
    fit = fitted("two-tower", DATA, VIEW, negatives=10, batch_size=3, epochs=10)
    assert max(fit.curves["validation"]) > 0.7


def test_a_log_of_single_clicks_is_refused():
    with pytest.raises(FitError, match="no user has two training clicks"):
        fitted("two-tower", clicks([(0, 1), (1, 2)], users=2, items=3))
