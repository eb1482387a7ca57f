"""Live nodes of all back ends, and drills on them."""

from datetime import UTC, datetime
from typing import Any

from prefect_spot.backend import Backend, Machine, backend_class, backend_names
from prefect_spot.errors import UsageError


def live() -> list[dict[str, Any]]:
    machines = [machine for _, machine in _all()]
    if not machines:
        return []
    from prefect_spot.ledger import database, views  # slow to load

    ledger = database.Ledger()
    expiries = {job: views.expiries(ledger, job) for job in {machine.job for machine in machines}}
    return [_view(each) | {"expiry": expiries[each.job].get(each.name, "unknown")} for each in machines]


def preempt(name: str, *, silent: bool) -> dict[str, Any]:
    running = [(backend, machine) for backend, machine in _all() if machine.state == "running"]
    found = [(b, machine) for b, machine in running if f"{machine.name}-".startswith(f"{name.lower()}-")]
    if len(found) != 1:
        names = ", ".join(machine.name for _, machine in found or running)
        cause = f'"{name}" fits more than one node' if found else f'no running node is named "{name}"'
        raise UsageError(f"{cause}; choose from {names}" if names else f"{cause}; no node is running")
    backend, machine = found[0]
    backend.preempt(machine, silent=silent)
    return _view(machine) | {"silent": silent}


def _all() -> list[tuple[type[Backend], Machine]]:
    backends = [backend_class(name) for name in sorted(backend_names())]
    found = [(backend, machine) for backend in backends for machine in backend.all_machines()]
    return sorted(found, key=lambda each: each[1].started_at)


def _view(machine: Machine) -> dict[str, Any]:
    view = {name: getattr(machine, name) for name in ("name", "job", "zone", "machine_type", "spot", "state")}
    return view | {
        "started_at": datetime.fromtimestamp(machine.started_at, UTC).isoformat(timespec="milliseconds")
    }
