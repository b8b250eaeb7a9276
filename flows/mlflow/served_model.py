"""The code of a registered model. MLflow copies this file into the model, where recause need not be installed."""

import importlib
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext


def _ids(cell: Any) -> tuple[str, ...] | None:
    """An optional cell is absent, None or NaN when it is not given."""
    return None if cell is None or isinstance(cell, float) else tuple(map(str, cell))


class ServedRecommender(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        self.module = importlib.import_module(f"{context.model_config['package']}.recommender")
        self.recommender = self.module.Recommender.load(Path(context.artifacts["recommender"]), self.module.FILE_NAME)

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        rows = []
        queries = model_input.to_dict("records")
        for (candidates, exclude), alike in groupby(
            queries, lambda query: (_ids(query.get("candidates")), _ids(query.get("exclude")))
        ):
            users = [query["user_id"] for query in alike]
            rows += self.recommender.recommend(
                users, int((params or {}).get("k", 10)), candidates=candidates, exclude=exclude or ()
            )
        return pd.DataFrame(rows, columns=self.module.COLUMNS)


set_model(ServedRecommender())
