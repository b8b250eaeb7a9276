"""The `post_click` view: among a user's clicks, the ones that they went on to like or engage with."""

import polars as pl
from scipy.special import chdtrc

from data_contracts import Col
from pipeline.config.study import Signal, Study

# With this many in training, a validation part of the usual size still has enough users to compare methods on.
_PLENTY_OF_USERS = 1000
_NOTABLE = 0.1
_LUCK = 1e-3


def with_both_kinds(clicks: pl.DataFrame, signal: Signal) -> pl.DataFrame:
    """The clicks of the users who have some with the signal and some without. Those with it are relevant."""
    flag = pl.col(signal)
    return clicks.filter((flag.any() & ~flag.all()).over(Col.USER)).with_columns(flag.alias(Col.RELEVANT))


def choose_signal(study: Study, train: pl.DataFrame) -> tuple[Signal, bool]:
    """The study's own signal, or else the like, unless likes are rare or look bought; and whether it is the latter."""
    if study.evaluation.post_click:
        return study.evaluation.post_click, False
    clicks = train.filter(Col.CLICK)
    by_like, by_engagement = (with_both_kinds(clicks, each)[Col.USER].n_unique() for each in (Col.LIKE, Col.ENGAGED))
    if by_like < _PLENTY_OF_USERS and by_engagement > 2 * by_like:
        return Col.ENGAGED, False
    is_bought = 2 * by_engagement > by_like and _likes_look_bought(clicks)
    return Col.ENGAGED if is_bought else Col.LIKE, is_bought


def _likes_look_bought(clicks: pl.DataFrame) -> bool:
    """Whether many likes come from users who did not engage, and those likes gather on certain items.

    Then something about the item, such as a campaign, earns likes whatever the user made of it.
    """
    items = clicks.filter(~pl.col(Col.ENGAGED)).group_by(Col.ITEM).agg(pl.len(), pl.sum(Col.LIKE))
    counts, likes = (items[column].to_numpy().astype(float) for column in ("len", Col.LIKE))
    if not _NOTABLE * clicks[Col.LIKE].to_numpy().sum() < likes.sum() < counts.sum():
        return False
    rate, freedom = likes.sum() / counts.sum(), len(items) - 1
    pearson = ((likes - rate * counts) ** 2 / counts).sum() / (rate * (1 - rate))
    # The excess over its degrees of freedom, per click, is the share of the variance that lies between items.
    return bool(pearson - freedom > _NOTABLE * counts.sum() and chdtrc(freedom, pearson) < _LUCK)
