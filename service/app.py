"""Puts the service together."""

from pathlib import Path

import sqlalchemy as sa
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware

from stagewatch.errors import StagewatchError
from stagewatch.version import VERSION

from . import tokens
from .api import (
    about,
    admin,
    agents,
    comparison,
    documents,
    fleet,
    history,
    reports,
    runs,
    slowness,
    watches,
    webhooks,
)
from .context import Service
from .dashboard.routes import mount
from .monitoring import Monitor, TimedRequests
from .settings import ServiceSettings
from .store.database import Database
from .store.migrate import migrate


def open_service(settings: ServiceSettings) -> Service:
    """With its database migrated, and an admin token in it."""
    db = Database(settings.database)
    try:
        settings.make_home()
        if db.engine.dialect.name == "sqlite":
            Path(str(db.engine.url.database)).touch(mode=0o600)  # It holds the secrets of specs.
        migrate(db)
        with db.write() as tx:
            tokens.ensure_admin(tx, settings)
    except sa.exc.DatabaseError as error:
        raise StagewatchError(f"cannot use the database {db.engine.url}: {error.orig}") from None
    except OSError as error:
        raise StagewatchError(f"cannot write the server's state: {error}") from None
    return Service(db, settings)


def create_app(service: Service) -> FastAPI:
    """The routes alone; `background` does the rest of a server's work."""
    app = FastAPI(
        title="Stagewatch",
        version=VERSION,
        openapi_url=None,  # `about` serves it, behind a token.
        generate_unique_id_function=lambda route: route.name,
        # Metrics are Prometheus's. Looking for OpenTelemetry would cost every request.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.service = service
    app.state.monitor = Monitor(service)
    app.add_middleware(GZipMiddleware, minimum_size=100_000, compresslevel=1)
    app.add_middleware(TimedRequests, monitor=app.state.monitor)
    # Routes are matched in order, so the busiest come first.
    for router in (
        agents.router,
        watches.router,
        runs.router,
        history.router,
        reports.router,
        comparison.router,
        documents.configs,
        documents.curricula,
        fleet.router,
        admin.router,
        slowness.router,
        webhooks.router,
        about.router,
        about.public,
    ):
        app.include_router(router)
    mount(app)
    return app
