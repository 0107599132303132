from contextlib import closing

import pytest

from tests.service.harness import Harness
from tests.support.postgres import (  # noqa: F401
    BOTH_DATABASES,
    database_url,
    empty_database,
    postgres,
)


@pytest.fixture(scope="session", params=BOTH_DATABASES)
def shared_harness(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with closing(Harness(folder, empty_database(request, folder))) as harness, harness.http:
        yield harness


@pytest.fixture
def api(shared_harness):
    """The service with no data, on each kind of database. `api.reset(...)` changes settings."""
    return shared_harness.reset()
