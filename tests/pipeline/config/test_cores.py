import os
from unittest import mock

import pytest
import torch

from pipeline.config import cores
from pipeline.config.errors import InputError
from pipeline.training.device import choose_device


@pytest.mark.parametrize(
    ("files", "usable"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "800000 100000", "pod/cpu.max": "200000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_limit_sets_the_threads(files, usable, tmp_path, monkeypatch):
    for name, text in (files | {"own": "0::/pod/job\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(cores, "_visible_cores", lambda: 64)
    with mock.patch.dict(os.environ, {"POLARS_MAX_THREADS": "5"}, clear=True), mock.patch("torch.set_num_threads"):
        cores.share_the_machine()
        assert (int(os.environ.get("OMP_NUM_THREADS", 64)), os.environ["POLARS_MAX_THREADS"]) == (usable, "5")


def test_the_users_own_way_of_waiting_stays():
    with mock.patch.dict(os.environ, {"OMP_WAIT_POLICY": "ACTIVE", "OMP_NUM_THREADS": "1"}, clear=True):
        cores.share_the_machine()
        assert "GOMP_SPINCOUNT" not in os.environ


def test_a_gpu_is_chosen_by_its_number(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [choose_device(each) for each in ("auto", "cpu", "cuda", "cuda:1")] == ["cuda", "cpu", "cuda", "cuda:1"]
    for wish, message in (("cuda:2", "the last that torch finds here is cuda:1"), ("cuda:x", "Unknown device")):
        with pytest.raises(InputError, match=message):
            choose_device(wish)
