"""A recommender as an MLflow model that loads without recause and without pickle."""

import shutil
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array

from pipeline import scoring
from pipeline.scoring.recommender import FILE_NAME, Recommender
from pipeline.storage.digests import digest_of, digest_of_file

_REQUIREMENTS = ("mlflow", "numpy", "pandas", "safetensors", "torch")
_ARTIFACT = "recommender"

SIGNATURE = ModelSignature(
    Schema(
        [
            ColSpec("string", "user_id"),
            ColSpec(Array(DataType.string), "candidates", required=False),
            ColSpec(Array(DataType.string), "exclude", required=False),
        ]
    ),
    Schema(
        [
            ColSpec("string", "user_id"),
            ColSpec("string", "item_id"),
            ColSpec("long", "rank"),
            ColSpec("double", "score"),
            ColSpec("string", "source"),
        ]
    ),
    ParamSchema([ParamSpec("k", "long", 10)]),
)


def save_model(source: Path, scratch: Path) -> Path:
    """Pack the recommender in the folder `source`, and return the model's folder, which is inside `scratch`."""
    code = Path(scoring.__file__).parent
    # Python prefers a package that is already imported, so each version of the code gets a name of its own.
    package = f"recause_scoring_{digest_of({path.name: digest_of_file(path) for path in code.glob('*.py')})}"
    shutil.copytree(code, scratch / package, ignore=shutil.ignore_patterns("__pycache__"))
    arrays = scratch / _ARTIFACT
    arrays.mkdir()
    for path in source.glob(f"{FILE_NAME}.*"):
        shutil.copyfile(path, arrays / path.name)
    mlflow.pyfunc.save_model(
        str(scratch / "model"),
        python_model=str(Path(__file__).with_name("served_model.py")),
        code_paths=[str(scratch / package)],
        artifacts={_ARTIFACT: str(arrays)},
        model_config={"package": package},
        signature=SIGNATURE,
        input_example=_example(Recommender.load(source, FILE_NAME)),
        # A local version such as `+cpu` cannot be installed from an index.
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in _REQUIREMENTS],
    )
    return scratch / "model"


def load_recommender(model: Path) -> Recommender:
    """The recommender of a saved model, under this release's code."""
    return Recommender.load(model / "artifacts" / _ARTIFACT, FILE_NAME)


def verify_model(model: Path, source: Path) -> None:
    """Raise unless MLflow loads the model, and it answers as the recommender in `source` does."""
    expected = Recommender.load(source, FILE_NAME)
    query = _example(expected)
    answer = mlflow.pyfunc.load_model(str(model)).predict(query)
    if answer["item_id"].tolist() != [row["item_id"] for row in expected.recommend(query["user_id"].tolist())]:
        raise RuntimeError("The registered model does not give the lists of the model that was trained.")


def _example(recommender: Recommender) -> pd.DataFrame:
    return pd.DataFrame({"user_id": [recommender.user_ids[row] for row in recommender.modelled.nonzero()[:2, 0]]})
