"""All that faces outward: the Prefect flow, MLflow and the command line. Internal.

The libraries read these settings when they are imported, so they are set here. The user's own values stay.
"""

import logging
import os

from pipeline.config.cores import share_the_machine

_DEFAULTS = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # A pooled connection would outlive a workspace that is deleted and made again, as happens in a notebook.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
    # MLflow's own retries are silent and take a quarter of an hour, so `flows.mlflow.retries` does them.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT": "60",
    "PGCONNECT_TIMEOUT": "30",
    # A model states its own requirements. Those of a uv project in the working folder are not its.
    "MLFLOW_UV_AUTO_DETECT": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    # Progress goes to Prefect's UI as well, and Prefect's own tracebacks go only there.
    "PREFECT_LOGGING_EXTRA_LOGGERS": "recause",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
}

for _key, _value in _DEFAULTS.items():
    os.environ.setdefault(_key, _value)
share_the_machine()

if not logging.getLogger("recause").level:
    logging.getLogger("recause").setLevel("DEBUG" if os.environ.get("RECAUSE_DEBUG") else "INFO")
