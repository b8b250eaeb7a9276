"""RecTools' SASRec on Beauty. `benchmarks.sasrec_peer` runs this file in RecTools' own environment, and reads its JSON.

After each epoch it prints the seconds of training so far, and hit@10 on validation and on test.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.item_net import IdEmbeddingsItemNet


def dataset_of(sequences: list[list[int]], held_out: int) -> Dataset:
    rows = [(user, item, at) for user, items in enumerate(sequences) for at, item in enumerate(items[:-held_out])]
    table = pd.DataFrame(rows, columns=["user_id", "item_id", "datetime"])
    return Dataset.construct(table.assign(weight=1.0, datetime=pd.to_datetime(table["datetime"], unit="D")))


def main(source: str, length: str, seconds: str) -> None:
    sequences = [list(map(int, line.split()[1:])) for line in Path(source).read_text().splitlines()]
    datasets = {held_out: dataset_of(sequences, held_out) for held_out in (2, 1)}
    sizes = {"n_factors": 64, "n_blocks": 1, "n_heads": 1, "session_max_len": int(length)}
    model = SASRecModel(**sizes, dropout_rate=0.2, lr=1e-3, loss="softmax", item_net_block_types=(IdEmbeddingsItemNet,))

    def hits(held_out: int) -> float:
        users = range(len(sequences))
        lists = model.recommend(users, datasets[held_out], 10, filter_viewed=True, on_unsupported_targets="ignore")
        return float(
            (lists["item_id"] == lists["user_id"].map(lambda user: sequences[user][-held_out])).sum() / len(users)
        )

    spent = 0.0
    while spent < float(seconds):
        started = time.perf_counter()
        model.fit_partial(datasets[2], min_epochs=1, max_epochs=1)
        spent += time.perf_counter() - started
        print(json.dumps([spent, hits(2), hits(1)]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
