"""The service about itself: health, the caller, schemas and Prometheus."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from stagewatch.config.schema import json_schema
from stagewatch.protocol.views import Token
from stagewatch.version import VERSION

from .auth import CAN_READ, Anyone, TheService
from .routing import guarded_router

public = APIRouter(tags=["service"])
router = guarded_router("", "service")


@public.get("/healthz", openapi_extra={"security": []})
def check_health(service: TheService) -> dict[str, str]:
    """503 while the database is out of reach."""
    with service.db.read():
        return {"status": "ok", "version": VERSION}


@router.get("/v1/me")
async def get_caller(caller: Anyone) -> Token:
    return caller


@router.get("/v1/schema", dependencies=[CAN_READ])
def get_run_spec_schema() -> dict[str, Any]:
    return json_schema()


@router.get("/openapi.json", include_in_schema=False, dependencies=[CAN_READ])
def get_api_schema(request: Request) -> Response:
    schema = request.app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return JSONResponse(schema | {"security": [{"token": []}]})


@router.get("/metrics", response_class=Response, dependencies=[CAN_READ])
def get_prometheus_metrics(request: Request) -> Response:
    return Response(request.app.state.monitor.render(), media_type=CONTENT_TYPE_LATEST)
