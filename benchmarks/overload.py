"""`recause serve` under ten times the load that it can carry, from clients that give up after half a second."""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle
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


async def flood(port: int, bodies: list[dict], per_second: float, seconds: float, patience: float) -> Flood:
    """Requests leave at a fixed rate, however the earlier ones fare."""
    outcome, idle = Flood(), []

    async def exchange(line: str, body: str, patience: float) -> tuple[int, bytes]:
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{line} HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        try:
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), patience)
        except TimeoutError:
            writer.close()
            return GAVE_UP, b""
        answer = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        idle.append((reader, writer))
        return int(head.split()[1]), answer

    async def ask(body: dict) -> None:
        status, answer = await exchange("POST /recommend", json.dumps(body), patience)
        outcome.statuses[status] += 1
        if status == 200:
            outcome.received.add(json.loads(answer)["request_id"])

    async def look() -> None:
        outcome.health.append((await exchange("GET /health", "", max(patience, 5)))[0])

    started = time.monotonic()
    async with asyncio.TaskGroup() as group:
        for number, body in zip(range(int(per_second * seconds)), cycle(bodies)):
            if (early := started + number / per_second - time.monotonic()) > 0 or number % 16 == 0:
                await asyncio.sleep(early)
            group.create_task(ask(body))
            if number % int(per_second / 2) == 0:
                group.create_task(look())
    for _, writer in idle:
        writer.close()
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
            outcome = asyncio.run(flood(int(port), bodies, 10 * carried, seconds=10, patience=0.5))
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
