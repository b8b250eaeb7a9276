"""Stores that refuse, stall or lie behind a proxy, each played by a web server on loopback."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from pipeline.config.errors import InputError
from pipeline.features.media_files import files_by_cell
from pipeline.sources import buckets
from tests.flows.processes import free_port
from tests.studies import events_of, ingested

pytestmark = pytest.mark.xdist_group("stores")

CSV = b"user,item\na,x\n"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, body = self.server.answer(self.path)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        with suppress(ConnectionError):
            for byte in self.do_HEAD():
                time.sleep(self.server.pause)
                self.wfile.write(bytes([byte]))


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.pause, server.answer = f"http://127.0.0.1:{server.server_port}", 0, lambda _: (200, CSV)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def as_s3(server, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return server


def events(folder, path):
    return events_of(ingested(folder, None, {"path": path}))


DENIED = 403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


def test_the_right_to_get_an_object_is_enough_to_read_it(as_s3, tmp_path):
    as_s3.answer = lambda path: (200, CSV) if path == "/shop/log.csv" else DENIED
    assert events(tmp_path, "s3://shop/log.csv") == [("a", "x")]
    for path in ("log", "*.csv", "log/**/*.csv"):
        with pytest.raises(InputError, match=r"Cannot read s3://shop/.*(Forbidden|Access Denied)"):
            events(tmp_path, f"s3://shop/{path}")


def test_a_glob_does_not_pass_over_a_folder_that_cannot_be_listed(as_s3, tmp_path):
    listings = {
        "log%2F": "".join(f"<CommonPrefixes><Prefix>log/{name}/</Prefix></CommonPrefixes>" for name in "ab"),
        "log%2Fa%2F": f"<Contents><Key>log/a/1.csv</Key><Size>{len(CSV)}</Size></Contents>",
    }

    def answer(path):
        if listing := listings.get(path.partition("prefix=")[2].partition("&")[0]):
            return 200, f"<ListBucketResult><KeyCount>1</KeyCount>{listing}</ListBucketResult>".encode()
        return (200, CSV) if path.endswith("a/1.csv") else DENIED if "prefix=log%2Fb" in path else (404, b"")

    as_s3.answer = answer
    assert events(tmp_path, "s3://shop/log/[a]/*.csv") == [("a", "x")]
    with pytest.raises(InputError, match="Access Denied"):
        events(tmp_path, "s3://shop/log/*/*.csv")


@pytest.mark.parametrize("path", ["log.csv", "log.csv?format=csv", "log/*.csv"])
@pytest.mark.parametrize(("status", "message"), [(503, "503.*Unavailable"), (403, "403.*Forbidden"), (404, "No file")])
def test_a_web_servers_refusal_is_named(status, message, path, server, tmp_path):
    server.answer = lambda _: (status, b"")
    with pytest.raises(InputError, match=message):
        events(tmp_path, f"{server.url}/{path}")


def test_a_proxy_is_used(server, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    assert events(tmp_path, f"http://127.0.0.1:{free_port()}/log.csv") == [("a", "x")]


def test_a_download_ends_only_if_it_stalls(server, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "_PATIENCE_SECONDS", 0.5)
    (file,) = buckets.Store(url := f"{server.url}/log.csv").files(url)
    server.pause = 0.05
    assert file.copy_into(tmp_path).read_bytes() == CSV
    server.pause = 2
    with pytest.raises(InputError, match="Timeout"):
        file.copy_into(tmp_path)


def test_azures_client_is_given_the_account_of_a_url(tmp_path, monkeypatch):
    given = []

    class Empty:
        def __init__(self, _scheme, **options):
            given.append((options.get("account_name"), options.get("account_host")))

        def ls(self, *_, **__):
            return []

    monkeypatch.setattr(fsspec, "filesystem", Empty)
    buckets.Store("az://logs/clicks")
    buckets.Store("abfss://logs@shop.dfs.core.windows.net/clicks")
    files_by_cell([("a", "abfss://photos@art.dfs.core.windows.net/a.png", "")], tmp_path, beside_table=False)
    assert given == [(None, None), ("shop", "shop.blob.core.windows.net"), ("art", "art.blob.core.windows.net")]
