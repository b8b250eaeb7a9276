"""The cache of compiled loops."""

import importlib
import sys

import pytest

SOURCES = {
    "a_limit": "LIMIT = 1\n",
    "a_deep_part": "from pipeline.training.native import inlined\n@inlined\ndef deep():\n    return 1\n",
    "a_part": (
        "from a_deep_part import deep\nfrom pipeline.training.native import inlined\n"
        "@inlined\ndef part():\n    return deep()\n"
    ),
    "a_loop": (
        "from a_limit import LIMIT\nfrom a_part import part\nfrom pipeline.training.native import compiled\n"
        "@compiled\ndef loop():\n    return part() + LIMIT\n"
    ),
}


def freshly_imported():
    """The loop's result, and whether its code came from the cache."""
    try:
        loop = importlib.import_module("a_loop").loop
        return loop(), bool(loop.stats.cache_hits)
    finally:
        for name in SOURCES:
            sys.modules.pop(name, None)


@pytest.mark.parametrize("upgraded", ["a_deep_part", "a_limit"])
def test_a_loop_is_compiled_again_when_what_it_takes_from_another_file_changes(upgraded, tmp_path, monkeypatch):
    for name, source in SOURCES.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert [freshly_imported(), freshly_imported()] == [(2, False), (2, True)]
    (tmp_path / f"{upgraded}.py").write_text(SOURCES[upgraded].replace("1", "10"))
    assert freshly_imported() == (11, False)
