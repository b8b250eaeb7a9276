"""The commands that start no server."""

import csv
import os
import pty
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime

import polars as pl
import pytest

from flows.cli.export import write_recommendations
from pipeline.config.errors import InputError
from tests.flows.processes import environment, recause, shop_in
from tests.studies import shop_log, write_study

HEAVY_MODULES = {"torch", "polars", "pydantic", "prefect", "mlflow", "numpy"}


def modules_imported_by(*arguments, folder=None):
    """Run a command in a fresh process, and return the names of all that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "recause", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=folder, env=environment())
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def read_until_closed(descriptor):
    """Return all that was written to a pseudo-terminal. Reading one that is closed raises."""
    shown = b""
    with suppress(OSError), os.fdopen(descriptor, "rb", buffering=0) as terminal:
        while True:
            piece = terminal.read(4096)
            if not piece:
                break
            shown += piece
    return shown


def test_help_imports_nothing_heavy():
    imported = modules_imported_by("--help")
    assert "flows.cli" in imported
    assert not imported & HEAVY_MODULES


def test_the_flags_of_a_request_need_only_pydantic():
    assert modules_imported_by("recommend", "--help") & HEAVY_MODULES == {"pydantic"}


def test_init_does_without_torch(tmp_path):
    shop_in(tmp_path, methods={})
    imported = modules_imported_by("init", "day1.csv", folder=tmp_path)
    assert "polars" in imported
    assert not imported & {"torch", "prefect", "mlflow"}


def test_check_may_import_torch_but_does_without_prefect_and_mlflow(tmp_path):
    study = shop_in(tmp_path, methods={})
    imported = modules_imported_by("check", study, folder=tmp_path)
    assert "polars" in imported
    assert not imported & {"prefect", "mlflow"}


@pytest.mark.slow
def test_a_run_without_tuning_or_recordings_does_without_their_libraries(tmp_path):
    imported = modules_imported_by("run", shop_in(tmp_path), folder=tmp_path)
    assert "pipeline.running.steps" in imported
    assert not imported & {"optuna", "av"}


def test_check_counts_and_says_what_can_run(cli, tmp_path):
    rows = shop_log()
    study = shop_in(tmp_path)
    summary = cli("check", study, "--methods", "ease,cr", "--json")
    likes = (rows["rating"] >= 4).sum()
    assert summary["data"] == {
        "rows": len(rows),
        "rejected": 0,
        "users": 80,
        "items": 60,
        "clicks": len(rows),
        "likes": likes,
        "anonymous": 0,
        "first_time": "2023-11-14T22:13:20Z",
        "last_time": datetime.fromtimestamp(rows["time"].max(), UTC).strftime("%FT%TZ"),
    }
    assert [row["status"] for row in summary["methods"]] == ["ok", "skipped"]
    shown = cli("check", study, "--methods", "ease,cr")
    for part in ("needs an exposure feature", "Times run from 2023-11-14", "Items include '000'", "The busiest, 'u"):
        assert part in shown


def test_check_gives_no_line_to_each_of_many_files(cli, tmp_path):
    study = shop_in(tmp_path)
    for day in range(2, 9):
        text = shop_log(seed=day).with_columns(event=pl.lit("aimé")).write_csv()
        (tmp_path / f"day{day}.csv").write_bytes(text.encode("cp1252"))
    lines = [line for line in cli("check", study).splitlines() if line.strip()]
    assert len(lines) == len(set(lines))
    assert sum("1252" in line for line in lines) == 1


def test_a_terminal_gets_one_live_line_which_is_gone_at_the_end(tmp_path):
    screen, device = pty.openpty()
    words = [sys.executable, "-m", "recause", "check", shop_in(tmp_path)]
    variables = environment(TERM="xterm")
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=device, env=variables) as process:
        os.close(device)
        shown = read_until_closed(screen)
    assert process.returncode == 0
    assert b"Reading the log" in shown
    cursor_up = b"\x1b[1A"
    assert shown.count(b"\n") == 1
    assert shown.count(cursor_up) == 1


def test_too_few_rows_are_counted_in_the_message(cli, tmp_path):
    (tmp_path / "log.csv").write_text("user,item\na,1\nb,2\nc,3\n")
    assert "3 rows give 3 clicks by 3 users on 3 items" in cli("check", write_study(tmp_path), status=2)


def test_an_error_prints_no_control_characters(cli, tmp_path):
    (tmp_path / "log.csv").write_text("user,item,time\na,1,\x1b[2J\x07\n")
    message = cli("check", write_study(tmp_path, {"time": "time"}), status=2)
    assert r"\x1b[2J\x07" in message
    assert all(line.isprintable() for line in message.split("\n"))


@pytest.mark.parametrize("command", ["check", "run", "schedule"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "log.path=day1.cvs"], "Did you mean 'day1.csv'"),
        (["--set", "log.user=usr"], "Did you mean 'user'"),
        (["--set", "log.like=rating >>= 4"], "not a SQL condition"),
        (["--set", "evaluation.objective=slate/auc"], "needs `slate`"),
        (["--set", 'features.a={kind = "tags", column = "stok"}'], "Did you mean 'stock'"),
        (["--set", "log.where=rating > 9"], "The log has no clicks"),
        (["--set", "log.time=user"], "user is not a time"),
        (["--set", "items.id=stock"], "not in the item file"),
        (["--set", 'features.a={kind = "image", files = "photos/{id}.jpg"}'], "there is no file"),
        (["--methods", "cr"], "No method can run"),
        (["--methods", "dcie"], "Did you mean 'dice'"),
        (["--metods", "dice"], "No such option"),
    ],
)
def test_a_mistake_ends_with_status_2_before_any_server_starts(cli, tmp_path, command, arguments, message):
    assert message in cli(command, shop_in(tmp_path), *arguments, status=2)
    assert not (tmp_path / "workspace" / "prefect").exists()
    assert not (tmp_path / "workspace" / "mlflow.db").exists()


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("", "Missing command"),
        ("chek study.toml", "No such command"),
        ("check", "STUDY"),
        ("experiment", "See `recause experiment --help`"),
        ("experiment start shop", "--challenger"),
        ("experiment start shop --challenger best", "a version's number, or baseline"),
        ("experiment start shop --challenger 0", "from 1 to"),
        ("run study.toml --device gpu", "none of auto"),
        ("serve shop --explore 10", "from 0 to 1"),
        ("serve shop --port 70000", "from 0 to 65535"),
        ("recommend shop --user u1 --all", "does not go with"),
        ("recommend shop --context phone", "NAME=VALUE"),
        ("recommend shop --all -k 0", "from 1 to"),
        ("promote shop --version 1 --unpin", "does not go with"),
        ("forget shop --user --study study.toml", "'--user' requires an argument"),
    ],
)
def test_a_mistake_in_the_command_line_ends_with_status_2(cli, command_line, message):
    assert message in cli(*command_line.split(), status=2)


def test_with_json_a_failure_is_json(cli):
    assert "Cannot read the study file" in cli("check", "absent.toml", "--json", status=2)["error"]
    assert "is not a workspace" in cli("recommend", "shop", "--all", "--json", status=2)["error"]
    assert "--metods" in cli("check", "study.toml", "--metods", "ease", "--json", status=2)["error"]


def test_init_prints_a_study_that_check_accepts(cli, tmp_path):
    shop_log().write_csv(tmp_path / "log.csv", separator=";")
    (tmp_path / "study.toml").write_text(cli("init", "log.csv"))
    summary = cli("check", "study.toml", "--json")
    assert summary["data"]["likes"] == (shop_log()["rating"] >= 4).sum()


def test_chinese_text_with_a_bom_and_crlf_under_the_c_locale(tmp_path):
    write_study(tmp_path, {"user": "用户"})
    rows = shop_log().select(用户="用户" + pl.col("user"), item="item")
    rows.write_csv(tmp_path / "log.csv", include_bom=True, line_terminator="\r\n")
    summary = recause(tmp_path, "check", "study.toml", LANG="C", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    users = pl.read_parquet(summary["tables"]["users"])
    assert set(users["user_id"]) == set(rows["用户"])


def test_ids_stay_text_in_a_spreadsheet_and_whole_in_parquet(tmp_path):
    ids = ["=1+1", "@SUM(A1)", "+1", "-x", "-5", "007"]
    chunks = [[{"user_id": id_, "item_id": id_, "rank": 1, "score": -0.5, "source": "model"}] for id_ in ids]
    for name in ("out.csv", "out.parquet"):
        assert write_recommendations(chunks, tmp_path / name) == 6
    escaped = ["'=1+1", "'@SUM(A1)", "'+1", "'-x", "-5", "007"]
    spreadsheet = pl.read_csv(tmp_path / "out.csv")
    assert spreadsheet["user_id"].to_list() == escaped
    assert spreadsheet["item_id"].to_list() == escaped
    assert pl.read_parquet(tmp_path / "out.parquet")["item_id"].to_list() == ids
    with pytest.raises(InputError, match=r"\.parquet or \.csv"):
        write_recommendations(chunks, tmp_path / "out.txt")


def test_a_columns_name_is_no_formula_in_a_spreadsheet(tmp_path):
    extras = {"=brand": "a", "'=brand": "b", "@size, in cm": "c", "plain": "d"}
    row = {"user_id": "u", "item_id": "i", "rank": 1, "score": 0.5, "source": "model"} | extras
    for name in ("out.csv", "out.parquet"):
        write_recommendations([[row]], tmp_path / name, list(extras))
    header, cells = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["user_id", "item_id", "rank", "score", "source", "'=brand", "'=brand", "'@size, in cm", "plain"]
    assert cells == [str(value) for value in row.values()]
    assert pl.read_parquet(tmp_path / "out.parquet").columns == list(row)
