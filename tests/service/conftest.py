import pytest

from tests.service.harness import Harness
from tests.support.postgres import database_url, postgres  # noqa: F401


@pytest.fixture
def make_api(tmp_path, database_url):  # noqa: F811
    """Gives a harness with these settings, on each kind of database."""
    made = []

    def make(**settings):
        made.append(Harness(tmp_path, database_url, **settings))
        return made[-1]

    yield make
    for harness in made:
        harness.close()


@pytest.fixture
def api(make_api):
    return make_api()
