"""The code of a registered model. MLflow copies this file into the model, where recause need not be installed."""

import importlib
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext


def _given(cell: Any) -> Any:
    """An optional cell is absent, None or NaN when it is not given. A list becomes a tuple of ids."""
    if isinstance(cell, str):
        return cell
    return None if pd.api.types.is_scalar(cell) else tuple(map(str, cell))


def _options(record: dict[str, Any]) -> dict[str, Any]:
    cells = {key: _given(record.get(key)) for key in ("candidates", "exclude", "history", "similar_to", "where")}
    return {key: cell for key, cell in cells.items() if cell is not None}


class ServedRecommender(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        self.module = importlib.import_module(f"{context.model_config['package']}.recommender")
        self.recommender = self.module.Recommender.load(Path(context.artifacts["recommender"]), self.module.FILE_NAME)

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        k, explain = int((params or {}).get("k", 10)), bool((params or {}).get("explain"))
        rows = []
        try:
            for options, alike in groupby(model_input.to_dict("records"), _options):
                users = [_given(record.get("user_id")) for record in alike]
                if None in users and not options.keys() & {"history", "similar_to"}:
                    raise self.module.RequestError("Each record needs a user_id, a history or similar_to.")
                for some in [[user] for user in users] if "history" in options or None in users else [users]:
                    rows += self.recommender.recommend([] if some == [None] else some, k, explain=explain, **options)
        except self.module.RequestError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        answer = pd.DataFrame(rows, columns=[*self.module.COLUMNS, *self.module.EXPLANATIONS * explain])
        # pandas would turn a missing user into NaN, which is not JSON.
        return answer.assign(user_id=pd.Series([row["user_id"] for row in rows], dtype=object))


set_model(ServedRecommender())
