"""Repeated reads of the same test rows."""

import numpy as np
import pytest
from scipy.stats import norm

from pipeline.selection.reads import TestReads as Reads
from pipeline.selection.reads import sampled_rows
from tests.studies import prepared, shop_log

HASHES = np.random.default_rng(0).integers(2**40, size=100_000)


def sample(rows):
    return np.sort(HASHES[rows])[:128].tolist()


def series(nights):
    reads, found = Reads(), []
    for night, rows in enumerate(nights):
        reads = Reads.model_validate_json(reads.after(str(night), sample(rows)).model_dump_json())
        found.append(reads)
    return found


def test_a_year_of_challengers_that_are_no_better_seldom_lets_one_in():
    reads = series([slice(5000)] * 365)
    p = 2 * norm.sf(np.random.default_rng(0).normal(size=(2000, 365)))
    assert reads[0].alpha == pytest.approx(0.05)
    assert (p < 0.05).any(1).mean() > 0.99
    assert (p < [each.alpha for each in reads]).any(1).mean() < 0.06
    assert len(reads[-1].model_dump_json()) < 5000, "MLflow's limit on a tag"


def test_the_same_look_again_is_not_counted():
    once = Reads().after("a", sample(slice(500)))
    assert once.after("a", sample(slice(500))) == once


def test_new_rows_bring_the_count_down():
    assert [each.number for each in series(slice(1000 * day, 1000 * (day + 1)) for day in range(5))] == [1] * 5
    window = series(slice(1000 * day, 1000 * (day + 10)) for day in range(60))
    assert 4 <= window[-1].number <= 7
    assert series([slice(50_000)] * 9 + [slice(10_000)])[-1].number == 10


def test_a_pair_keeps_its_hash_as_the_log_grows(tmp_path):
    before, after = (set(sampled_rows(prepared(tmp_path, rows))) for rows in (shop_log().tail(800), shop_log()))
    assert len(before & after) > 0.7 * len(before) > 20
