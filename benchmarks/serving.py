"""The time to answer a request with a history, from `recause serve` and from MLflow's server."""

import argparse
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import recause
from benchmarks.measuring import print_table
from tests.flows.processes import answers, free_port, running, until

REQUESTS = 1000


def milliseconds(port: str, route: str, bodies: list[dict], clients: int) -> np.ndarray:
    def client(number: int) -> list[float]:
        connection, times = http.client.HTTPConnection("127.0.0.1", int(port)), []
        for body in bodies[number::clients]:
            started = time.perf_counter()
            connection.request("POST", route, json.dumps(body).encode(), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200 or not response.read():
                raise RuntimeError(f"{route} answered {response.status}")
            times.append(1000 * (time.perf_counter() - started))
        return times

    with ThreadPoolExecutor(clients) as pool:
        return np.concatenate(list(pool.map(client, range(clients))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a study that has been run")
    parser.add_argument("--workspace", type=Path, default=Path("workspace"))
    arguments = parser.parse_args()
    name, workspace, rng = arguments.name, arguments.workspace.resolve(), random.Random(0)
    model = recause.load_model(name, workspace=workspace)
    asked = [{"user_id": rng.choice(model.user_ids), "history": rng.sample(model.item_ids, 5)} for _ in range(REQUESTS)]
    ours = ["recause", "serve", name, "--workspace", str(workspace)]
    servers = {
        "`recause serve`": (ours, "/recommend", asked),
        "with `--explore 0.1 --log DIR`": ([*ours, "--explore", "0.1", "--log", "benchmark-log"], "/recommend", asked),
        "`mlflow models serve`": (
            ["mlflow", "models", "serve", "-m", f"models:/{name}@champion", "--env-manager", "local"],
            "/invocations",
            [{"dataframe_records": [each]} for each in asked],
        ),
    }

    def row(label: str) -> list[str]:
        (command, route, bodies), port = servers[label], free_port()
        with running(
            workspace, *command, "--port", port, MLFLOW_TRACKING_URI=f"sqlite:///{workspace}/mlflow.db"
        ) as server:
            until(lambda: answers(f"http://127.0.0.1:{port}/health"), server)
            alone, crowd = (milliseconds(port, route, bodies, clients) for clients in (1, 8))
        return [label, *(f"{each:.1f}" for each in (np.median(alone), *np.percentile(crowd, [50, 99])))]

    print_table(["Server", "Median ms, 1 client", "Median, 8 clients", "99th percentile, 8 clients"], map(row, servers))


if __name__ == "__main__":
    main()
