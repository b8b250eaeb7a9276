import subprocess
import sys

import pytest

COMMAND = """
import signal, sys, types
from flows import cli

def check(arguments):
    {}

class Field:
    def __set_name__(self, owner, name):
        signal.raise_signal(signal.SIGTERM)

signal.signal(signal.SIGINT, signal.default_int_handler)
cli.commands = types.SimpleNamespace(check=check)
sys.exit(cli.main(["check", "study.toml"]))
"""


@pytest.mark.parametrize(
    "moment",
    [
        pytest.param("exec('signal.raise_signal(signal.SIGINT)')", id="while a dataclass is made"),
        pytest.param("type('Model', (), {'field': Field()})", id="where it becomes another error"),
    ],
)
def test_a_signal_during_an_import_is_an_interruption(moment, tmp_path):
    (tmp_path / "command.py").write_text(COMMAND.format(moment))
    ended = subprocess.run([sys.executable, "-m", "command"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr) == (1, "recause: Interrupted. The next run resumes from here.\n")
