"""Telling someone that a night went wrong: a Prefect event, and a message through the study's notification blocks."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.blocks.abstract import NotificationBlock, NotificationError
from prefect.blocks.core import Block
from prefect.events import emit_event
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run

from pipeline.config.addresses import without_secrets
from pipeline.config.study import Study

HELD, SEVERE, FAILED = "recause.promotion.held", "recause.health.severe", "recause.run.failed"
DECIDED = "recause.experiment.decided"
# The tag of a flow run whose failure has been told, by the run itself or by the schedule that watched it.
ALERTED_TAG = "alerted"
_SUBJECTS = {
    HELD: "the new version is not live",
    SEVERE: "the data or the champion is broken",
    FAILED: "a run failed",
    DECIDED: "the A/B test has a result",
}

log = logging.getLogger("recause")


@dataclass(frozen=True)
class Alerter:
    """The alerts of one study. `blocks` names its notification blocks, each as type/name."""

    study: str
    blocks: Sequence[str] = ()

    @classmethod
    def of(cls, study: Study) -> "Alerter":
        return cls(study.name, study.alerts.notify)

    def check_blocks(self) -> None:
        """Warn now of a block that could not notify on the night when it is needed."""
        for name in self.blocks:
            with _warning_on_error(name):
                _load(name)

    def send(self, event: str, message: str) -> None:
        message = without_secrets(message) if event == FAILED else message
        resource = {"prefect.resource.id": f"recause.study.{self.study}", "prefect.resource.name": self.study}
        emit_event(event, resource, payload={"study": self.study, "message": message})
        for name in self.blocks:
            with _warning_on_error(name):
                block = _load(name)
                # Most blocks would otherwise say nothing of a message that was refused.
                with block.raise_on_failure():
                    block.notify(message, f"recause, {self.study}: {_SUBJECTS[event]}")

    @contextmanager
    def on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.send(FAILED, str(error) or type(error).__name__)
            # The process may yet be killed before Prefect hears of the failure, and would then count as crashed.
            if flow_run.id:
                with suppress(httpx.HTTPError, ObjectNotFound):
                    mark_as_alerted(UUID(flow_run.id))
            raise


def mark_as_alerted(run_id: UUID) -> None:
    """Tag a flow run, so that no schedule raises a second alert for it."""
    with get_client(sync_client=True) as client:
        tags = client.read_flow_run(run_id).tags
        client.update_flow_run(run_id, tags=sorted({*tags, ALERTED_TAG}))


def _load(name: str) -> Any:
    block = Block.load(name)
    if not isinstance(block, NotificationBlock):
        raise TypeError("it is not a notification block")
    return block


@contextmanager
def _warning_on_error(block: str) -> Iterator[None]:
    """A message that cannot be sent must neither fail a run nor hide why one failed."""
    try:
        yield
    except Exception as error:
        log.warning(f"Cannot notify through the Prefect block '{block}': {_reason(error)}")


def _reason(error: Exception) -> str:
    """An error may quote the webhook's address, of which even the path is a secret, or an answer that repeats it."""
    if isinstance(error, NotificationError):
        status = re.search(r"\berror=(\d{3})\b", error.log)
        return f"its service answered {status[1]}" if status else "its service did not take the message"
    return re.split(r" for url|\S+://", str(error))[0] or type(error).__name__
