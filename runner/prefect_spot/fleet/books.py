"""Keeps the ledger and the log in step with the fleet."""

import itertools
import logging
from collections.abc import Iterable

from prefect_spot.backend import Backend, Machine
from prefect_spot.fleet.clock import Clock
from prefect_spot.ledger.bill import settled
from prefect_spot.ledger.recorder import Recorder
from prefect_spot.ledger.tables import EventRow, JobRow, NodeRow
from prefect_spot.planning.actions import Launch
from prefect_spot.store.journal import attempt_id

Logger = logging.Logger | logging.LoggerAdapter[logging.Logger]
_WARNINGS = ("loss", "waiting", "trouble")


class Books:
    def __init__(
        self, recorder: Recorder, job: JobRow, owner: int, backend: Backend, clock: Clock, log: Logger
    ):
        self.recorder = recorder
        self.job = job
        self.log = log
        self._owner = owner
        self._backend = backend
        self._clock = clock
        self._numbers = itertools.count(1)
        self._nodes = {row.name: row for row in recorder.ledger.rows(NodeRow, job.id)}
        self._earlier_spend = self._spend()

    def spend(self) -> float:
        """Dollars since this process took the job."""
        return self._spend() - self._earlier_spend

    def announce(self, kind: str, words: str, node: str | None = None) -> None:
        number = attempt_id(self._owner, next(self._numbers))
        self.recorder.note(
            EventRow(job=self.job.id, id=number, at=self._clock.now(), kind=kind, node=node, words=words)
        )
        self.log.log(logging.WARNING if kind in _WARNINGS else logging.INFO, "%s", words)

    def intend(self, launch: Launch) -> None:
        """On record before the call, so that no node is ever bought unrecorded."""
        offer = launch.offer
        self._nodes[launch.node] = self.recorder.note(
            NodeRow(
                job=self.job.id,
                name=launch.node,
                zone=offer.zone,
                machine_type=offer.machine_type.name,
                spot=offer.spot,
                price=offer.price,
                on_demand_price=offer.on_demand_price,
                replaces=launch.replaces,
                ordered_at=self._clock.now(),
            )
        )
        self.recorder.flush()

    def withdraw(self, node: str) -> None:
        """The launch was refused."""
        del self._nodes[node]
        self.recorder.ledger.forget_node(self.job.id, node)

    def stamp(self, node: str, field: str, ago: float = 0) -> None:
        if row := self._nodes.get(node):
            self.recorder.note(row, unless_set=field, **{field: self._clock.now() - ago})

    def settle(self, machines: Iterable[Machine]) -> None:
        for machine in machines:
            if (row := self._nodes.get(machine.name)) and row.ended_at is None:
                fields = settled(self._backend, machine, self._clock.now())
                self.recorder.note(row, unless_set="ended_at", **fields)

    def _spend(self) -> float:
        return sum(row.cost_usd for row in list(self._nodes.values()))
