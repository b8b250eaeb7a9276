"""IPS and SNIPS on the Open Bandit sample, beside those of its makers' package: obp 0.4.1, with seaborn."""

from importlib.resources import files

import numpy as np
import polars as pl
from obp.ope.estimators import InverseProbabilityWeighting, SelfNormalizedInverseProbabilityWeighting

from benchmarks.measuring import print_table
from pipeline.metrics.off_policy import estimates, support


def row(policy: str, campaign: str) -> list[object]:
    """The model shows everyone the log's three most clicked items. The log has no user ids, so each row is a user."""
    log = pl.read_csv(files("obp").joinpath(f"dataset/obd/{policy}/{campaign}/{campaign}.csv").read_bytes())
    item, click, chance = (log[column].to_numpy() for column in ("item_id", "click", "propensity_score"))
    place, users = log["position"].to_numpy() - 1, np.arange(len(log))
    best = np.argsort(-np.bincount(item, click), kind="stable")[:3]
    weights, nothing = (best[place] == item) / chance, np.zeros(len(log))
    ours = estimates(users, weights, click.astype(float), nothing, nothing)
    shown = np.zeros((len(log), item.max() + 1, 3))
    shown[:, best, np.arange(3)] = 1
    theirs = [
        estimator().estimate_policy_value(reward=click, action=item, position=place, pscore=chance, action_dist=shown)
        for estimator in (InverseProbabilityWeighting, SelfNormalizedInverseProbabilityWeighting)
    ]
    values = (ours.ips.mean(), theirs[0], ours.snips.mean(), theirs[1])
    return [
        f"{policy}/{campaign}",
        *(f"{value:.10g}" for value in values),
        support(users, weights).can_tell(click.mean()),
    ]


if __name__ == "__main__":
    rows = (row(policy, campaign) for policy in ("random", "bts") for campaign in ("all", "men", "women"))
    print_table(["Log", "IPS", "obp's", "SNIPS", "obp's", "Enough for a figure"], rows)
