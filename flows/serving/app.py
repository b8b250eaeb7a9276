"""The HTTP routes, over the same recommender as every other way of asking."""

import secrets
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from anyio import CapacityLimiter, to_thread
from fastapi import Depends, FastAPI, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest

from flows.serving.follower import Follower
from flows.serving.messages import MOST_BYTES, Answer, Question, Refusal, ServerHealth
from flows.serving.served_log import ServedLog
from pipeline.scoring.errors import RequestError
from pipeline.scoring.exploration import Exploration
from pipeline.scoring.request import Request

# More would only fight over the interpreter. With two, one slow request does not hold up the rest.
_THREADS = 2
_BODY = {"required": True, "content": {"application/json": {"schema": Question.model_json_schema()}}}


def build_app(follower: Follower, explore: Exploration | None, served: ServedLog | None, token: str) -> FastAPI:
    """With a `token`, `POST /recommend` needs it as a bearer token."""
    app, threads = FastAPI(title=f"recause: {follower.name}", redoc_url=None), CapacityLimiter(_THREADS)

    async def authorised(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not (given and secrets.compare_digest(given.credentials.encode(), token.encode())):
            advice = "Send the server's token in the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def answer(user_id: str | None, **fields: Any) -> Response:
        version, model = follower.live
        users = [] if user_id is None else [user_id]
        asked: dict[str, Any] = fields | {"history": fields["history"] or []}
        items = model.recommend(users, explore=explore, **asked)
        request_id = uuid.uuid4().hex
        if served:
            served.add(request_id, version, user_id, Request(**fields), items)
        return JSONResponse({"version": version, "request_id": request_id, "items": items})

    @app.post(
        "/recommend",
        response_model=Answer,
        responses={status: {"model": Refusal} for status in (401, 413, 422)},
        dependencies=[Depends(authorised)] if token else [],
        openapi_extra={"requestBody": _BODY},
    )
    async def recommend(request: HttpRequest) -> Response:
        """List items for a user, for a history, or like an item."""
        try:
            question = Question.model_validate_json(await _body(request))
            return await to_thread.run_sync(partial(answer, **dict(question)), limiter=threads)
        except ValidationError as error:
            raise HTTPException(422, " ".join(map(_sentence, error.errors()[:5]))) from None
        except RequestError as error:
            raise HTTPException(422, str(error)) from None

    @app.get("/health")
    async def health() -> ServerHealth:
        """Which version is being served, and whether the registry and the served log are in order."""
        problems = [each.problem for each in (follower, served) if each and each.problem]
        status: Any = "degraded" if problems else "ok"
        return ServerHealth(status=status, name=follower.name, version=follower.live.version, problems=problems)

    @app.exception_handler(HTTPException)
    async def refuse(_: HttpRequest, error: HTTPException) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    return app


async def _body(request: HttpRequest) -> bytearray:
    """FastAPI would read a body of any size, and before it looks at the token."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"A request may have at most {MOST_BYTES:,} bytes.")
    return body


def _sentence(fault: Mapping[str, Any]) -> str:
    # After the field's name come indices, and the names of a union's branches.
    name, *rest = fault["loc"] or [""]
    field = name[:100] + "".join(f"[{part}]" for part in rest if isinstance(part, int))
    if fault["type"] == "extra_forbidden":
        return f"There is no field '{field}'. The fields are {', '.join(Question.model_fields)}."
    return f"{field or 'The body'}: {fault['msg']}."
