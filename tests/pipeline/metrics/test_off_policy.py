import numpy as np
import pytest

from benchmarks.off_policy import PLACES, Feed
from pipeline.metrics.off_policy import estimates, guessed_rewards, support
from pipeline.metrics.statistics import Sample, estimate


def test_the_estimators_on_four_rows():
    users, weights, rewards = np.array([0, 0, 0, 1]), np.array([2.0, 0, 4, 0]), np.array([1.0, 1, 0, 0])
    found = estimates(users, weights, rewards, np.array([0.5, 0.9, 0.25, 0.9]), np.array([0.5, 0.1, 0.25, 0.15]))
    assert [each.mean() for each in found] == pytest.approx([1 / 4, 2 / 4, 2 / 6, 2 / 4, -0.5])
    assert support(users, weights)[:2] == pytest.approx((36 / 20, -0.5))


def test_a_guess_knows_nothing_of_its_own_users_rewards():
    users, items, places = np.arange(100) % 10, np.arange(100) % 7, np.arange(100) % 3
    rewards = (np.arange(100) % 4 == 0).astype(float)
    before = guessed_rewards(users, places, rewards, items, items)[0]
    after = guessed_rewards(users, places, np.where(users == 3, 1, rewards), items, items)[0]
    assert (before == after)[users == 3].all()
    assert (before != after)[users == 4].any()


@pytest.mark.parametrize(
    ("weights", "users", "can_tell"),
    [([1.0], 2000, True), ([1.0, 0.0], 2000, False), ([2.0], 2000, False), ([1.0], 10, False), ([0.0], 2000, False)],
    ids=["the logged policy", "half without support", "wrong propensities", "ten users", "no match"],
)
def test_when_a_log_can_tell(weights, users, can_tell):
    assert support(np.arange(4000) // (4000 // users), np.resize(weights, 4000)).can_tell(0.1) == can_tell


def test_intervals_cover_the_true_rate_in_200_logs_with_position_bias():
    covered = []
    for seed in range(200):
        feed = Feed.draw(seed, 300, items=8)
        lists, log = np.argsort(-feed.appeal, axis=1)[:, :PLACES], feed.log(seed, 1200, 0.4)
        user, item, position, click = (log[key].to_numpy() for key in ("user", "item", "position", "click"))
        own, users = lists[user, position - 1], np.unique(user, return_inverse=True)[1]
        weights = (own == item) / log["propensity"].to_numpy()
        found = estimates(users, weights, click, *guessed_rewards(users, position, click, item, own))
        # Each log has new users, so the truth is that of all the users that there might be.
        everyone = Feed.draw(seed, 20_000, items=8)
        truth = everyone.true_rate(np.arange(20_000), np.argsort(-everyone.appeal, axis=1)[:, :PLACES])
        intervals = (estimate(Sample(each, np.zeros(1))) for each in (found.dr, found.ips, found.snips))
        covered.append([each.low <= truth <= each.high for each in intervals])
    assert all(0.92 <= share <= 0.98 for share in np.mean(covered, 0))
