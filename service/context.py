"""What the routes and the background loops work with."""

from dataclasses import dataclass

from .settings import ServiceSettings
from .store.database import Database


@dataclass(frozen=True)
class Service:
    db: Database
    settings: ServiceSettings
