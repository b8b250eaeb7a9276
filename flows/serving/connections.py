"""Closing connections that stall. uvicorn times only those that are idle between requests."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# Longer than a load balancer's usual 60, so that it never sends a request down a connection that is closing.
IDLE_SECONDS = 75
REQUEST_SECONDS = 10


class TimedConnection(H11Protocol):
    """A request has `REQUEST_SECONDS` from its first byte to arrive whole, however it trickles in."""

    _timer: asyncio.TimerHandle | None = None
    _is_receiving = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._close_in(REQUEST_SECONDS)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        state, was_receiving = self.conn.their_state, self._is_receiving
        self._is_receiving = state is h11.SEND_BODY or (state is h11.IDLE and bool(self.conn.trailing_data[0]))
        if not self._is_receiving:
            # This also ends a client that never reads its answer.
            self._close_in(IDLE_SECONDS + REQUEST_SECONDS)
        elif not was_receiving:
            self._close_in(REQUEST_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _close_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self.transport.abort)
