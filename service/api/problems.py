"""Every error leaves as RFC 9457 problem JSON."""

import logging
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from itertools import islice

import sqlalchemy as sa
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stagewatch.config.problems import SpecError
from stagewatch.errors import StagewatchError
from stagewatch.protocol.views import FieldError, Problem
from stagewatch.report.wording import printable

from ..errors import Invalid, Refusal

MAX_ERRORS = 50
KINDS = (
    StagewatchError,
    RequestValidationError,
    HTTPException,
    ClientDisconnect,
    OverflowError,
    sa.exc.SQLAlchemyError,
    Exception,
)
logger = logging.getLogger(__name__)


async def respond(_request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError(body=bytes()):
            return _invalid([("body", "must be JSON, sent with `Content-Type: application/json`")])
        case RequestValidationError():
            # Pydantic's messages leave the input out, which may be a secret.
            return _invalid((_field(found["loc"]), found["msg"]) for found in error.errors())
        case Refusal() if not isinstance(error, Invalid):
            challenge = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
            return _problem(error.status, str(error), headers=challenge)
        case StagewatchError():
            return _invalid(by_field(error))
        case HTTPException():
            return _problem(error.status_code, error.detail, headers=error.headers)
        case ClientDisconnect():
            return _problem(400, "the request broke off")
        case OverflowError() | sa.exc.DataError():
            return _invalid([("", "a number is too large to store")])
        case sa.exc.OperationalError() | sa.exc.TimeoutError() | sa.exc.InterfaceError():
            logger.warning("the database failed a request: %s", getattr(error, "orig", error))
            return _problem(503, "the database is not available; try again", {"Retry-After": "1"})
    logger.error("a request failed", exc_info=error)
    return _problem(500, "the server failed; its log says why")


def _field(location: tuple[str | int, ...]) -> str:
    inside = location[1:] if location[:1] in (("body",), ("query",), ("path",)) else location
    return ".".join(map(str, inside or location))[:200]


def by_field(error: StagewatchError) -> Iterable[tuple[str, str]]:
    if isinstance(error, SpecError):
        return error.errors
    return [(error.field, error.message) if isinstance(error, Invalid) else ("", str(error))]


def field_errors(errors: Iterable[tuple[str, str]]) -> list[FieldError]:
    shown = islice(errors, MAX_ERRORS)
    return [FieldError(field=printable(field), message=printable(text)) for field, text in shown]


def _invalid(errors: Iterable[tuple[str, str]]) -> Response:
    found = field_errors(errors)
    lines = (f"{error.field}: {error.message}" if error.field else error.message for error in found)
    return _problem(422, "\n".join(lines), errors=found)


def _problem(
    status: int,
    detail: str,
    headers: Mapping[str, str] | None = None,
    errors: Iterable[FieldError] = (),
) -> Response:
    title = HTTPStatus(status).phrase
    problem = Problem(title=title, status=status, detail=printable(detail), errors=list(errors))
    return Response(problem.model_dump_json(), status, headers, "application/problem+json")
