"""Trying a call to MLflow again after a fault that may pass, and giving up in time."""

import logging
import os
import re
from collections.abc import Callable
from functools import wraps
from http import HTTPStatus
from typing import ParamSpec, TypeVar

import requests
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import OperationalError
from tenacity import RetryCallState, RetryError, Retrying, retry_if_exception, stop_after_attempt, stop_before_delay

from flows.mlflow.location import DATABASE
from pipeline.config.addresses import server_link, without_secrets

P = ParamSpec("P")
T = TypeVar("T")

RETRY_SECONDS = [2.0, 10.0, 30.0, 60.0]
PATIENCE_SECONDS = 180
_BUSY = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS

log = logging.getLogger("recause")


class StoreUnavailable(OSError):
    """The store has been given up on. A retried call that holds another does not try again."""


def retried(call: Callable[P, T]) -> Callable[P, T]:
    """The call must be safe to make again after it has failed half way."""

    @wraps(call)
    def patient(*args: P.args, **kwargs: P.kwargs) -> T:
        attempts = Retrying(
            retry=retry_if_exception(may_pass),
            stop=stop_after_attempt(len(RETRY_SECONDS) + 1) | stop_before_delay(PATIENCE_SECONDS),
            wait=lambda state: RETRY_SECONDS[min(state.attempt_number, len(RETRY_SECONDS)) - 1],
            before_sleep=_say_what_is_awaited,
        )
        try:
            return attempts(call, *args, **kwargs)
        except RetryError as error:
            last = error.last_attempt.exception()
            advice = "Finished stages are kept, and the next run goes on from them."
            # Prefect would log the causes, which quote the store's whole address.
            raise StoreUnavailable(f"Gave up on {_store()}: {gist(last)} {advice}") from None

    return patient


def may_pass(error: BaseException) -> bool:
    if isinstance(error, MlflowException):
        return "disk is full" in str(error) or _is_passing(error.get_http_status_code())
    if isinstance(error, requests.HTTPError):
        return error.response is None or _is_passing(error.response.status_code)
    return isinstance(error, requests.RequestException | OperationalError)


def _is_passing(status: int) -> bool:
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _BUSY


def _say_what_is_awaited(state: RetryCallState) -> None:
    error = state.outcome.exception() if state.outcome else None
    log.warning(f"Waiting for {_store()}, and trying again in {state.upcoming_sleep:g} s: {gist(error)}")


def _store() -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    return f"MLflow at {server_link(uri)}" if uri else f"MLflow's {DATABASE} in the workspace"


def gist(error: BaseException | None) -> str:
    """A failed request's message names its whole chain of causes, of which the last says what happened."""
    while error and (cause := error.__cause__ or error.__context__):
        error = cause
    said = str(error).strip().partition("\n")[0] or type(error).__name__
    return re.sub(r"\.?$", ".", without_secrets(said)[:300], count=1)
