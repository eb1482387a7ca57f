import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from prefect_spot import SpotError
from prefect_spot.ledger import views
from prefect_spot.ledger.database import REVISION, Ledger
from prefect_spot.ledger.tables import JobRow, Row


def add_job(ledger, id, started_at=1.0):
    process = {"host": "another machine", "pid": 1, "born": 0}
    fields = {"flow": "f", "run_name": "r", "pool": {}, "terms": {}, "process": process, "alive_until": 2.0}
    ledger.write([(JobRow, JobRow(id=id, started_at=started_at, **fields).model_dump())])


def test_the_migrations_build_the_tables_that_the_models_describe():
    with Ledger().engine.connect() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, Row.metadata) == []
        assert context.get_current_revision() == REVISION


def test_many_jobs_can_make_and_write_one_ledger_at_once():
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: add_job(Ledger(), f"job-{number}"), range(16)))
    assert len(Ledger().jobs()) == 16


def test_a_job_is_found_by_its_id_a_unique_prefix_or_last():
    ledger = Ledger()
    add_job(ledger, "abc1", started_at=2)
    add_job(ledger, "abd2", started_at=1)
    assert [ledger.job(name).id for name in ("abd2", "ABC", "last")] == ["abd2", "abc1", "abc1"]
    for name, cause in (("ab", "more than one"), ("%", "no job id starts with"), ("x' OR 1", "no job id")):
        with pytest.raises(SpotError, match=cause):
            ledger.job(name)


def test_a_job_that_stopped_renewing_its_row_is_interrupted():
    add_job(Ledger(), "job")
    assert views.job_state(Ledger().job("job")) == "interrupted"


def test_a_newer_ledger_is_refused_in_words():
    with sqlite3.connect(Ledger().path) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(SpotError, match="from a newer prefect-spot"):
        Ledger()
