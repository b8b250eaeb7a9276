import json
import shutil

import pytest

from flows.cli import main
from tests.flows.shops import two_versions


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


@pytest.fixture(scope="session")
def trained_shop(tmp_path_factory, prefect_url):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_URL", prefect_url)
        return two_versions(tmp_path_factory.mktemp("shop"))


@pytest.fixture
def in_shop(trained_shop, with_prefect, tmp_path, monkeypatch):
    """A copy of that shop as the working folder."""
    shutil.copytree(trained_shop, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
