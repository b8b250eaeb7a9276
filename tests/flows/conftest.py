import json

import pytest

from flows.cli import main


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run a command in this process, from `tmp_path`. Returns its output, parsed if it is JSON."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert returned == status, err
        assert "Traceback" not in err
        return json.loads(out) if "--json" in arguments else out + err

    return call
