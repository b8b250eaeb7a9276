"""The `post_click` view: among a user's clicks, the ones that they went on to like or engage with."""

import polars as pl

from data_contracts.names import Col
from pipeline.config.study import Signal, Study

# With this many in training, a validation part of the usual size still has enough users to compare methods on.
_PLENTY_OF_USERS = 1000


def with_both_kinds(clicks: pl.DataFrame, signal: Signal) -> pl.DataFrame:
    """The clicks of the users who have some with the signal and some without. Those with it are relevant."""
    flag = pl.col(signal)
    return clicks.filter((flag.any() & ~flag.all()).over(Col.USER)).with_columns(flag.alias(Col.RELEVANT))


def choose_signal(study: Study, train: pl.DataFrame) -> Signal:
    """The study's own, or else the like, unless likes are rare and engagement covers over twice as many users."""
    if study.evaluation.post_click:
        return study.evaluation.post_click
    clicks = train.filter(Col.CLICK)
    by_like, by_engagement = (with_both_kinds(clicks, each)[Col.USER].n_unique() for each in (Col.LIKE, Col.ENGAGED))
    return Col.ENGAGED if by_like < _PLENTY_OF_USERS and by_engagement > 2 * by_like else Col.LIKE
