"""What every API route does first: check the token, then read a body of bounded size."""

import codecs
from collections.abc import Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import pydantic_core
from fastapi import APIRouter, Request, Response, params
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from stagewatch.config.problems import did_you_mean
from stagewatch.protocol.requests import MAX_CODE_BYTES
from stagewatch.protocol.views import Problem

from ..errors import Invalid
from .auth import authenticate
from .database_threads import DatabaseThreads

P = ParamSpec("P")
T = TypeVar("T")

MIB = 2**20
MAX_BODY_BYTES = MIB
LARGER_BODIES = {
    "/v1/code/{sha256}": MAX_CODE_BYTES,
    "/v1/diagnose": 64 * MIB,
    "/v1/watches/evidence": 64 * MIB,
    "/v1/watches/records": 64 * MIB,
    "/v1/workers/{worker_id}/evidence": 64 * MIB,
    "/v1/workers/{worker_id}/records": 32 * MIB,
}
# With two pools, queued writers hold up no token check.
_CHECKERS = DatabaseThreads(8, "token")
_WRITERS = DatabaseThreads(1, "write")  # Writers take turns anyway.


def bounded(request: Request, limit: int, refusal: Exception) -> Receive:
    """Raises `refusal` as soon as the body is known to have more than `limit` bytes."""
    size = 0

    async def receive() -> Message:
        nonlocal size
        if int(request.headers.get("content-length", 0)) > limit:
            raise refusal
        message = await request.receive()
        if (size := size + len(message.get("body", b""))) > limit:
            raise refusal
        return message

    return receive


class _StrictRequest(Request):
    async def json(self) -> Any:
        """Unlike the standard library's, this parser bounds nesting and refuses broken Unicode."""
        try:
            return pydantic_core.from_json((await self.body()).removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise HTTPException(422, f"the body is not valid JSON: {error}") from None


class _GuardedRoute(APIRoute):
    """FastAPI would read and parse a stranger's body before any dependency could turn them away."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        limit = LARGER_BODIES.get(self.path, MAX_BODY_BYTES)
        too_large = f"the body is over this route's limit of {limit // MIB} MiB"
        known = sorted(set(_query_names(self.dependant)))

        async def guarded(request: Request) -> Response:
            request.state.caller = await _CHECKERS.run(authenticate, request)
            _refuse_unknown(request, known)
            # FastAPI lets only this class of error out of its reading of a body.
            refusal = HTTPException(413, too_large)
            return await handle(_StrictRequest(request.scope, bounded(request, limit, refusal)))

        return guarded


def _query_names(dependant: Dependant) -> Iterator[str]:
    yield from (field.alias for field in dependant.query_params)
    for inner in dependant.dependencies:
        yield from _query_names(inner)


def _refuse_unknown(request: Request, known: list[str]) -> None:
    """A misspelt filter would otherwise list everything."""
    for name in request.query_params:
        if name not in known:
            takes = f"; this route takes {', '.join(known) or 'none'}"
            raise Invalid(
                name[:100], f"is not a known parameter{did_you_mean(name, known) or takes}"
            )


def in_one_hop(route: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """For a busy route that writes: FastAPI would check its small answer in a second thread."""

    @wraps(route)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return await _WRITERS.run(route, *args, **kwargs)

    return run


def guarded_router(prefix: str, tag: str, *roles: params.Depends) -> APIRouter:
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        dependencies=roles,
        route_class=_GuardedRoute,
        responses={"4XX": {"model": Problem, "description": "A refusal, as problem JSON"}},
    )
