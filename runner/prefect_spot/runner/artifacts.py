"""A job's progress and cost, as artifacts of its flow run in Prefect's UI."""

import threading
from contextlib import suppress
from contextvars import copy_context
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate

from prefect_spot.ledger import views
from prefect_spot.ledger.database import Ledger
from prefect_spot.units import dollars

_EVERY = 3


class Artifacts:
    """Updates them on a thread. A server that is down costs the artifacts and nothing else."""

    def __init__(self, ledger: Ledger, job_id: str, flow_run_id: UUID) -> None:
        self._ledger = ledger
        self._job_id = job_id
        self._flow_run_id = flow_run_id
        self._sent: dict[str, tuple[UUID, object]] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._run,), name="spot-artifacts", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(5)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(_EVERY)
            with suppress(Exception), get_client(sync_client=True) as client:
                job = self._ledger.job(self._job_id)
                progress = _percent_done(views.status(self._ledger, job))
                self._send(client, "spot-progress", "progress", progress)
                self._send(client, "spot-cost", "markdown", _cost(views.report(self._ledger, job)))

    def _send(self, client: SyncPrefectClient, key: str, kind: str, data: object) -> None:
        if key not in self._sent:
            made = client.create_artifact(
                ArtifactCreate(key=key, type=kind, data=data, flow_run_id=self._flow_run_id)
            )
            self._sent[key] = (made.id, data)
        elif data != self._sent[key][1]:
            client.update_artifact(self._sent[key][0], ArtifactUpdate(data=data))
            self._sent[key] = (self._sent[key][0], data)


def _percent_done(status: views.View) -> float:
    """Of the tasks submitted so far."""
    parts = sum(each["done"] / each["total"] for each in status["running"] if each["total"])
    return round(float(100 * (status["tasks_finished"] + parts) / max(1, status["tasks_submitted"])), 1)


def _cost(report: views.View) -> str:
    rows = {
        "Cost": dollars(report["cost_usd"]),
        "The same work on demand": dollars(report["on_demand_cost_usd"]),
        "Nodes": len(report["nodes"]),
        "Preemptions": report["preemptions"],
        "Work repeated": f"{report['lost_work_s']:.1f} s",
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items())
    note = "The money is emulated." if report["emulated"] else "Disks, storage and traffic are not counted."
    return f"| Job `{report['id'][:8]}` | |\n|---|--:|\n{table}\n\n{note}"
