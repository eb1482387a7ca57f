"""What jobs that have ended leave behind: nodes, and their folders in the store."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from prefect_spot.backend import Machine, backend_class, backend_names
from prefect_spot.fleet.clock import SystemClock
from prefect_spot.fleet.provider import Provider
from prefect_spot.home import log_file
from prefect_spot.ledger import views
from prefect_spot.ledger.bill import settled
from prefect_spot.ledger.database import Ledger
from prefect_spot.ledger.tables import JobRow, NodeRow
from prefect_spot.store.objects import Store
from prefect_spot.store.ownership import AlreadyOwned, Ownership


@dataclass(frozen=True)
class Leftover:
    job: JobRow
    nodes: list[Machine]
    stored_bytes: int | None  # None if the job is too young to prune


def find(ledger: Ledger, older_than: float) -> list[Leftover]:
    nodes: dict[str, list[Machine]] = {}
    for name in backend_names():
        for machine in backend_class(name).all_machines():
            nodes.setdefault(machine.job, []).append(machine)
    found = []
    for job in ledger.jobs():
        is_old = max(0, time.time() - views.end_of(job)) >= older_than and Path(job.store).is_dir()
        if (is_old or job.id in nodes) and views.job_state(job) != "running":
            size = (
                sum(file.stat().st_size for file in Path(job.store).rglob("*") if file.is_file())
                if is_old
                else None
            )
            found.append(Leftover(job, nodes.get(job.id, []), size))
    return found


def remove(ledger: Ledger, leftover: Leftover) -> bool:
    """False if the job has come back to life meanwhile."""
    job = leftover.job
    with suppress(AlreadyOwned):
        if views.job_state(ledger.job(job.id)) != "running":
            end_nodes(ledger, job)
            if leftover.stored_bytes is not None:
                with _owning(job):
                    backend_class(job.pool["backend"]).forget(job.id) if job.pool["backend"] else None
                shutil.rmtree(job.store)
                log_file(job.id).unlink(missing_ok=True)
            return True
    return False


def end_nodes(ledger: Ledger, job: JobRow) -> None:
    """Removes a dead job's nodes, and closes their bills. Raises `AlreadyOwned` if it is not dead."""
    rows = {row.name: row for row in ledger.rows(NodeRow, job.id)}
    if not rows:
        return
    with _owning(job):
        backend = backend_class(job.pool["backend"])(job.pool["options"], job.id, job.started_at)
        provider = Provider(backend, SystemClock())
        for machine in provider.machines():
            last_word = machine if machine.state == "gone" else provider.remove(machine.name)
            if last_word and machine.name in rows:
                fields = rows[machine.name].model_dump() | settled(backend, last_word, time.time())
                ledger.write([(NodeRow, fields)])


@contextmanager
def _owning(job: JobRow) -> Iterator[None]:
    """The store, unlike this ledger, knows of an owner on another machine."""
    ownership = Ownership(Store(job.store), lease=60)
    try:
        yield
    finally:
        ownership.renew(state="interrupted")
