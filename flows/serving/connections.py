"""Closing connections that stall, which uvicorn does not, and refusing a flood before it costs any parsing."""

import asyncio
import json
import re
import socket
from collections.abc import Callable
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from flows.serving.messages import BUSY, MOST_BYTES, ROUTE

# Longer than a load balancer's usual 60, so that it never sends a request down a connection that is closing.
IDLE_SECONDS = 75
REQUEST_SECONDS = 10

_HEAD = re.compile(rb"POST %b HTTP/1\.1\r\n((?:[\w-]+:[^\r\n]*\r\n)*)\r\n" % ROUTE.encode())
_FRAMING = re.compile(rb"(?im)^(content-length|transfer-encoding|expect|connection(?=:.*close)):[ \t]*(.*?)\s*$")
_BODY = json.dumps({"error": BUSY}).encode()
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\ncontent-type: application/json\r\n"
_REFUSAL += b"content-length: %d\r\n\r\n%b" % (len(_BODY), _BODY)


class TimedConnection(H11Protocol):
    """A request has `REQUEST_SECONDS` from its first byte to arrive whole, however it trickles in.

    The usual way to a refusal costs about as much as a list does, so a flood would leave time for nothing else. A
    plain request for a list is refused right here if `refuses`, given the client's address, says so.
    """

    def __init__(self, *args: Any, refuses: Callable[[str], bool], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._refuses, self._is_receiving, self._unwanted = refuses, False, 0
        self._timer: asyncio.TimerHandle | None = None
        self.app_state = {**self.app_state, "has_left": self._has_left}

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._close_in(REQUEST_SECONDS)

    def data_received(self, data: bytes) -> None:
        self._unwanted = self._unwanted or self._refuse(data)
        skipped = min(self._unwanted, len(data))
        self._unwanted -= skipped
        if skipped < len(data):
            super().data_received(data[skipped:])
        state, was_receiving = self.conn.their_state, self._is_receiving
        has_begun = state is h11.IDLE and bool(self._unwanted or self.conn.trailing_data[0])
        self._is_receiving = has_begun or state is h11.SEND_BODY
        if not self._is_receiving:
            # This also ends a client that never reads its answer.
            self._close_in(IDLE_SECONDS + REQUEST_SECONDS)
        elif not was_receiving:
            self._close_in(REQUEST_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _has_left(self) -> bool:
        """This asks the socket, since a busy loop can take a while to hear that it has closed."""
        if self.transport.is_closing():
            return True
        try:
            with self.transport.get_extra_info("socket").dup() as own:
                return not own.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, ConnectionError)

    def _refuse(self, data: bytes) -> int:
        """The length of the request that begins here if it has been refused, and else 0."""
        is_idle = self.conn.their_state is self.conn.our_state is h11.IDLE and not self._is_receiving
        if not (is_idle and (head := _HEAD.match(data))) or self.flow.write_paused:
            return 0
        match _FRAMING.findall(head[1]):
            case [(name, size)] if name.lower() == b"content-length" and size.isdigit() and len(size) < 8:
                if int(size) <= MOST_BYTES and self._refuses(self.client[0] if self.client else "-"):
                    self.transport.write(_REFUSAL)
                    return head.end() + int(size)
        return 0

    def _close_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self.transport.abort)
