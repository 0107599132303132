from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from stagewatch.errors import StagewatchError
from stagewatch.service.store.database import Database
from stagewatch.service.store.migrate import migrate
from stagewatch.service.store.tables import metadata


def test_the_migrated_schema_is_the_declared_one(api):
    migrate(api.service.db)  # A second time, which must change nothing.
    with api.service.db.read() as tx:
        assert compare_metadata(MigrationContext.configure(tx.connection), metadata) == []


def test_a_database_of_a_later_version_is_refused(database_url):
    with closing(Database(database_url)) as db:
        migrate(db)
        with db.write() as tx:
            tx.connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
        with pytest.raises(StagewatchError, match="newer Stagewatch"):
            migrate(db)


@pytest.mark.parametrize("url", ["mysql://user:hunter2@host/db", "sqlite://", "nonsense"])
def test_an_unusable_address_says_what_would_do(url):
    with pytest.raises(StagewatchError, match="must be postgresql://") as refusal:
        Database(url)
    assert "hunter2" not in str(refusal.value)
