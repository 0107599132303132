"""Who is calling, and whether their role allows the route."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from stagewatch.protocol.views import Role, Token

from .. import tokens
from ..context import Service
from ..errors import Forbidden, Unauthorized


def authenticate(request: Request) -> Token:
    """By the Authorization header, or else by the dashboard's `app.state.browser_login`."""
    header = request.headers.get("authorization")
    if header is None:
        caller: Token | None = request.app.state.browser_login(request)
        if caller is None:
            raise Unauthorized("this needs a token: send `Authorization: Bearer TOKEN`")
        return caller
    scheme, _, secret = header.partition(" ")
    db = request.app.state.service.db
    caller = tokens.find(db, secret.strip()) if scheme.lower() == "bearer" else None
    if caller is None:
        raise Unauthorized("the token is unknown or revoked; check STAGEWATCH_TOKEN")
    return caller


def _having(*roles: Role) -> Callable[[Request], Coroutine[Any, Any, Token]]:
    async def check(request: Request) -> Token:
        caller: Token = getattr(request.state, "caller", None) or await run_in_threadpool(
            authenticate, request
        )
        if caller.role not in roles:
            raise Forbidden(f"this needs the role {' or '.join(roles)}; yours is {caller.role}")
        return caller

    return check


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CAN_READ = Depends(_having("viewer", "user", "admin"))
IS_ADMIN = Depends(_having("admin"))

Anyone = Annotated[Token, Depends(_having("viewer", "user", "worker", "admin"))]
Reader = Annotated[Token, CAN_READ]
Writer = Annotated[Token, Depends(_having("user", "admin"))]
Admin = Annotated[Token, IS_ADMIN]
Agent = Annotated[Token, Depends(_having("worker", "user", "admin"))]
TheService = Annotated[Service, Depends(_service)]
