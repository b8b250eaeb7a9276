"""An S3 server, a PostgreSQL server and a MariaDB server, on loopback."""

import getpass
import os
import re
import shutil
import subprocess
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

import boto3
import psycopg
import pymysql
import pytest

from tests.flows.processes import answers, free_port, running, until

SECRET_KEY = "s3-secret-7f3a9c"
PASSWORD = "pg-secret-51d2e8"


@dataclass
class Bucket:
    name: str
    client: object
    log: Path
    seen: int = 0

    @property
    def url(self):
        return f"s3://{self.name}"

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def upload(self, folder, prefix):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())

    def downloads(self):
        """The keys that have been fetched since the last call, by the server's own log."""
        keys = re.findall(rf"GET /{self.name}/([^ ?]+) HTTP", self.log.read_text())
        fresh, self.seen = keys[self.seen :], len(keys)
        return sorted(map(unquote, fresh))


@dataclass
class S3:
    url: str
    log: Path

    def new_bucket(self, monkeypatch):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        settings = {
            **{"ENDPOINT_URL": self.url, "ALLOW_HTTP": "true", "EC2_METADATA_DISABLED": "true"},
            **{"ACCESS_KEY_ID": "testing", "SECRET_ACCESS_KEY": SECRET_KEY},
            **dict.fromkeys(("REGION", "DEFAULT_REGION"), "us-east-1"),
            **dict.fromkeys(("CONFIG_FILE", "SHARED_CREDENTIALS_FILE"), os.devnull),
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        bucket = Bucket(f"b{uuid.uuid4().hex}", boto3.Session().client("s3"), self.log)
        bucket.client.create_bucket(Bucket=bucket.name)
        return bucket


@contextmanager
def s3_server(folder):
    port = free_port()
    with running(folder, "moto.server", "--host", "127.0.0.1", "--port", port) as server:
        until(lambda: answers(f"http://127.0.0.1:{port}/moto-api/"), server)
        yield S3(f"http://127.0.0.1:{port}", next(folder.glob("*.log")))


@dataclass
class Database:
    url: str

    def run(self, statement):
        with psycopg.connect(self.url, password=PASSWORD, autocommit=True) as connection:
            connection.execute(statement)

    def load(self, table, columns, rows):
        self.run(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
        with (
            psycopg.connect(self.url, password=PASSWORD) as connection,
            connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv)") as copy,
        ):
            copy.write(rows.write_csv(include_header=False))

    def new_database(self, monkeypatch):
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
        self.run(f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex}')}")
        return Database(f"{self.url.rpartition('/')[0]}/{name}")


@contextmanager
def postgres_server():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    # PostgreSQL refuses to run as root.
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()
    with TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [Path(initdb).with_name(program), "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run(
            "initdb", "--username", "shop", "--pwfile", "password", "--auth", "scram-sha-256", "-E", "UTF8", "--no-sync"
        )
        run(
            "pg_ctl",
            "start",
            "--log",
            "log",
            "--options",
            f"-h 127.0.0.1 -p {port} -k {folder} -c timezone=Asia/Kolkata",
        )
        try:
            yield Database(f"postgresql://shop@127.0.0.1:{port}/postgres")
        finally:
            run("pg_ctl", "stop", "--mode", "immediate")


@dataclass
class MariaDb:
    port: int
    name: str = ""

    @property
    def url(self):
        return f"mysql://shop@127.0.0.1:{self.port}/{self.name}"

    def run(self, *statements):
        with pymysql.connect(host="127.0.0.1", port=self.port, user="shop", database=self.name or None) as connection:
            for statement in statements:
                connection.cursor().execute(statement)
            connection.commit()

    def is_up(self):
        with suppress(pymysql.OperationalError):
            self.run()
            return True
        return False

    def new_database(self):
        self.run(f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex}')}")
        return MariaDb(self.port, name)


@contextmanager
def mariadb_server():
    if not (program := shutil.which("mariadbd") or shutil.which("mariadbd", path="/usr/sbin")):
        pytest.skip("MariaDB is not installed")
    database = MariaDb(int(free_port()))
    with TemporaryDirectory() as folder:
        # With no accounts and no InnoDB, the server starts at once in an empty folder.
        options = [
            *("--no-defaults", f"--user={getpass.getuser()}", f"--datadir={folder}", f"--socket={folder}/socket"),
            *("--bind-address=127.0.0.1", f"--port={database.port}", "--default-time-zone=+05:30"),
            *("--skip-grant-tables", "--skip-innodb", "--default-storage-engine=MyISAM"),
        ]
        with subprocess.Popen([program, *options], stderr=subprocess.DEVNULL) as server:
            try:
                until(database.is_up, server, pause=0.05)
                yield database
            finally:
                server.kill()
