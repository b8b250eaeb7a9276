"""Every media method on ml-latest-small with real posters: movies with a poster and 10 ratings, split 80/10/10."""

import argparse
from pathlib import Path

import polars as pl

from benchmarks.common import PAPERS_CR, compare, write_study
from benchmarks.measuring import print_table
from pipeline.config.findings import sentences

METHODS = [
    *("popularity", "ease", "mf", "vbpr", "causalrec", "mmgcn", "mmgcn-frozen", "cr", "hcr"),
    "content",
    "two-tower",
    "cr-paper",
    "deepstyle",
    "amr",
    "dvbpr",
    "mmgcn-cft",
    "mmgcn-ipw",
    "mmgcn-ct",
    "mmgcn-nr",
]


def poster_study(movielens: Path, posters: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    pictured = [int(path.stem) for path in posters.glob("*.jpg") if path.stem.isdigit()]
    pl.read_csv(movielens / "ratings.csv").filter(pl.col("movieId").is_in(pictured)).write_csv(folder / "ratings.csv")
    log = {"path": "ratings.csv", "user": "userId", "item": "movieId", "time": "timestamp", "like": "rating >= 4"}
    features = {
        "poster": {"kind": "image", "files": str(posters / "{id}.jpg"), "role": "exposure"},
        "title": {"kind": "text", "column": "title", "role": "exposure"},
        "genres": {"kind": "tags", "column": "genres", "separator": "|"},
        "tags": {"kind": "tags", "column": "tag", "path": str(movielens / "tags.csv")},
    }
    study = {
        "name": "posters",
        "log": log | {"min_item_clicks": 10},
        "items": {"path": str(movielens / "movies.csv"), "id": "movieId"},
        "features": features,
        "split": {"shares": [0.8, 0.1, 0.1]},
        "evaluation": {"objective": "natural/ndcg@20"},
    }
    return write_study(folder, study)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("movielens", type=Path, help="the ml-latest-small folder")
    parser.add_argument("posters", type=Path, help="a folder of <movieId>.jpg")
    parser.add_argument("--folder", type=Path, default=Path("workspace/posters"))
    arguments = parser.parse_args()
    outcome, _ = compare(
        poster_study(arguments.movielens.resolve(), arguments.posters.resolve(), arguments.folder),
        METHODS,
        [PAPERS_CR],
    )
    print(outcome.dataset.tables.record.data.model_dump(), *sentences(outcome.dataset.findings), sep="\n")
    rows = (
        (f"`{name}`", each.value("natural", "ndcg@20"), each.value("liked", "ndcg@20"))
        for name, each in outcome.test.items()
    )
    print_table(["Method", "`natural` NDCG@20", "`liked` NDCG@20"], rows)
    print("The strength of cr:", outcome.test["cr"].model.components[0].fits[0].record.chosen["strength"])


if __name__ == "__main__":
    main()
