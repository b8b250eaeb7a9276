"""`recause serve` under ten times the load that it can carry, from clients that give up after half a second."""

import argparse
import json
import random
import selectors
import socket
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import recause
from benchmarks.measuring import print_table
from benchmarks.serving import milliseconds
from tests.flows.processes import answers, free_port, running, until

GAVE_UP = 0


@dataclass
class Flood:
    """`received` has the ids of the answers that arrived, and `health` the status of each look at /health."""

    statuses: Counter[int] = field(default_factory=Counter)
    received: set[str] = field(default_factory=set)
    health: list[int] = field(default_factory=list)


def flood(port: int, bodies: list[dict], per_second: float, seconds: float, patience: float) -> Flood:
    """Requests leave at a fixed rate, however earlier ones fare. Bare sockets keep the client from falling behind."""

    def message(line: str, body: str = "") -> bytes:
        return f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

    def finish(connection: socket.socket, status: int, body: bytes = b"") -> None:
        _, is_a_look, _ = waiting.pop(connection)
        selector.unregister(connection)
        connection.close() if status == GAVE_UP else idle.append(connection)
        outcome.health.append(status) if is_a_look else outcome.statuses.update([status])
        if status == 200 and not is_a_look:
            outcome.received.add(json.loads(body)["request_id"])

    outcome, idle, waiting, selector = Flood(), [], {}, selectors.DefaultSelector()
    asked = cycle([message("POST /recommend", json.dumps(body)) for body in bodies])
    started, sent, total = time.monotonic(), 0, int(per_second * seconds)
    while sent < total or waiting:
        if sent < min(total, (time.monotonic() - started) * per_second):
            is_a_look, sent = sent % int(per_second / 2) == 0, sent + 1
            connection = idle.pop() if idle else socket.create_connection(("127.0.0.1", port))
            connection.sendall(message("GET /health") if is_a_look else next(asked))
            waiting[connection] = time.monotonic() + patience, is_a_look, bytearray()
            selector.register(connection, selectors.EVENT_READ)
        now = time.monotonic()
        for key, _ in selector.select(0 if sent < min(total, (now - started) * per_second) else 0.001):
            (received := waiting[key.fileobj][2]).extend(key.fileobj.recv(2**16))
            head, has_head, body = received.partition(b"\r\n\r\n")
            if has_head and len(body) == int(head.partition(b"content-length:")[2].split()[0]):
                finish(key.fileobj, int(head.split()[1]), body)
        for connection in list(takewhile(lambda each: waiting[each][0] < now, waiting)):  # noqa: B023
            finish(connection, GAVE_UP)
    for connection in idle:
        connection.close()
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a study that has been run")
    parser.add_argument("--workspace", type=Path, default=Path("workspace"))
    arguments, port, rng = parser.parse_args(), free_port(), random.Random(0)
    model = recause.load_model(arguments.name, workspace=arguments.workspace)
    bodies = [{"user_id": rng.choice(model.user_ids), "history": rng.sample(model.item_ids, 5)} for _ in range(1000)]
    with TemporaryDirectory() as folder:
        options = "--workspace", str(arguments.workspace.resolve()), "--port", port, "--log", "served"
        with running(Path(folder), "recause", "serve", arguments.name, *options) as server:
            until(lambda: answers(f"http://127.0.0.1:{port}/health"), server)
            carried = 8000 / milliseconds(port, "/recommend", bodies, 8).mean()
            outcome = flood(int(port), bodies, 10 * carried, seconds=10, patience=0.5)
            memory = server.memory_info().rss
            server.terminate()
            server.wait()
        logged = set(
            pl.read_parquet(Path(folder, "served")).sort("time")["request_id"].unique(maintain_order=True)[1000:]
        )
    figures = {"Carried a second": round(carried), "Answered": outcome.statuses[200], "Refused": outcome.statuses[503]}
    figures |= {"Given up": outcome.statuses[GAVE_UP], "Logged but not received": len(logged - outcome.received)}
    figures |= {"/health failed": sum(each != 200 for each in outcome.health), "MB": round(memory / 1e6)}
    print_table(list(figures), [[f"{each:,}" for each in figures.values()]])


if __name__ == "__main__":
    main()
