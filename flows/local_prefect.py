"""`python local_prefect.py HOST PORT` runs Prefect's server, closed to the pages of other sites.

A browser lets any page send requests to loopback, and Prefect has no setting short of a password that refuses them.
Two headers, which a page cannot forge, tell them from those of Prefect's own UI and clients:

- `Host` has the page's own domain, if that domain was made to resolve to loopback (DNS rebinding).
- `Origin` names the page that sent a POST or opened a WebSocket. Programs other than browsers send none.
"""

import sys
from http import HTTPStatus

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose


class SameOriginMiddleware:
    """Refuses the requests of any page that this server did not serve, and lets no such page frame the UI."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframeable(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Frame-Options"] = "SAMEORIGIN"
            await send(message)

        if scope["type"] == "lifespan" or _is_same_origin(Headers(scope=scope)):
            await self.app(scope, receive, send_unframeable)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            refusal = PlainTextResponse("This server answers only its own pages.", HTTPStatus.FORBIDDEN)
            await refusal(scope, receive, send)


def _is_same_origin(headers: Headers) -> bool:
    origin = headers.get("origin")
    return origin is None or origin == f"http://{headers.get('host')}"


def serve(host: str, port: int) -> None:
    """Serve Prefect's API and UI until the process is ended. Prefect reads its other settings from the environment."""
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    settings = get_current_settings().server
    app = SameOriginMiddleware(create_app(final=True))
    # Any port will do, since a tunnel may forward another.
    guarded = TrustedHostMiddleware(app, allowed_hosts=[host, "localhost"])
    uvicorn.run(
        guarded,
        host=host,
        port=port,
        timeout_keep_alive=settings.api.keepalive_timeout,
        log_level=settings.logging_level.lower(),
    )


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
