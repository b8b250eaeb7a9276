"""The command behind `make test-gpu`."""

from subprocess import CompletedProcess

import pytest
import torch

from benchmarks import gpu
from tests.pretend_device import pretend_device


def run(monkeypatch, *, has_card=True, tests_end_with=0):
    monkeypatch.setattr("sys.argv", ["gpu", "--clicks", "2000", "--methods", "mf"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Pretend 9000")
    monkeypatch.setattr(gpu.subprocess, "run", lambda command, **_: CompletedProcess(command, tests_end_with))
    gpu.main()


def test_without_a_card_it_says_so_and_fails(monkeypatch):
    with pytest.raises(SystemExit, match="There is no GPU to test"):
        run(monkeypatch, has_card=False)


def test_a_card_that_fails_the_tests_is_not_measured(monkeypatch):
    with pytest.raises(SystemExit, match="The tests failed on Pretend 9000"):
        run(monkeypatch, tests_end_with=1)


@pytest.mark.slow
def test_it_prints_the_cards_name_and_its_figures(monkeypatch, capsys):
    with pretend_device():
        run(monkeypatch)
    printed = capsys.readouterr().out
    assert all(
        each in printed for each in ("\nPretend 9000", "| `mf` |", "| One fit |", "| Lists of 20 for 80 users |")
    )
