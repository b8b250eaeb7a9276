"""Trying a call to MLflow again after a fault that may pass."""

import logging

from mlflow.exceptions import MlflowException
from tenacity import before_sleep_log, retry, retry_if_exception_type, stop_after_attempt

RETRY_SECONDS = [2.0, 10.0, 30.0]

# A function with this decorator must be safe to call again after it has failed half way.
retried = retry(
    retry=retry_if_exception_type(MlflowException),
    stop=stop_after_attempt(len(RETRY_SECONDS) + 1),
    wait=lambda state: RETRY_SECONDS[min(state.attempt_number, len(RETRY_SECONDS)) - 1],
    before_sleep=before_sleep_log(logging.getLogger("recause"), logging.WARNING),
    reraise=True,
)
