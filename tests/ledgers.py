"""Made-up jobs in a real ledger. Times are given as seconds since the job's start."""

import itertools
import random
import time
from dataclasses import asdict

from prefect_spot.ledger.database import Ledger
from prefect_spot.ledger.tables import AttemptRow, EventRow, JobRow, NodeRow
from prefect_spot.market import Terms

GB = 10**9


class MadeUpJob:
    def __init__(self, length=1000, state="completed", pool=None, emulated=False, **fields):
        self.origin = int(time.time()) - length
        self.ledger = Ledger()
        self.row = JobRow(
            **{"id": "job", "flow": "nightly", "run_name": "calm-otter", **fields},
            pool={"name": "etl", "backend": "emulator", "options": {}, "max_nodes": 2, **(pool or {})},
            terms=asdict(Terms(notice=30, emulated=emulated)),
            process={"host": "another machine", "pid": 1, "born": 0},
            state=state,
            started_at=self.origin,
            alive_until=time.time() + 600,
            ended_at=None if state == "running" else self.origin + length,
        )
        self._rows = []
        self._ids = (f"{number:08}" for number in itertools.count())
        self._attempt = AttemptRow(
            job="", id="", task="work", task_key="", task_run_id="", node=""
        ).model_dump()

    def node(self, name, started_at, ready_at, ended_at, spot=True, **fields):
        price = 1.2 if spot else 3.6
        cost = price * ((ended_at or time.time() - self.origin) - started_at) / 3600
        usual = {"zone": "zone-a", "machine_type": "small", "price": price, "on_demand_price": 3.6}
        times = {
            "ordered_at": started_at,
            "started_at": started_at,
            "ready_at": ready_at,
            "ended_at": ended_at,
        }
        row = NodeRow(job="", name=name, spot=spot, **(usual | {"cost_usd": cost} | times | fields))
        self._add(NodeRow, row.model_dump())

    def attempt(self, node, started_at, ended_at, **fields):
        given = {"id": next(self._ids), "node": node, "started_at": started_at, "ended_at": ended_at}
        outcome = "completed" if ended_at else "running"
        self._add(AttemptRow, self._attempt | given | {"outcome": outcome} | fields)

    def event(self, kind, at, node=None):
        self._add(EventRow, {"id": next(self._ids), "at": at, "kind": kind, "node": node, "words": kind})

    def saved(self):
        """The ledger and the job's row."""
        self.ledger.write([(JobRow, self.row.model_dump()), *self._rows])
        return self.ledger, self.row

    def _add(self, kind, fields):
        times = {
            name: self.origin + at for name, at in fields.items() if name.endswith("at") and at is not None
        }
        self._rows.append((kind, fields | times | {"job": self.row.id}))


def large_job(lines=40, nodes_per_line=5, attempts_per_node=2):
    """Lines of replacements, with notices, silent losses and fallbacks."""
    chance = random.Random(1)
    job = MadeUpJob(length=2000 * nodes_per_line)
    for line in range(lines):
        start, before = 20 + line * 3, None
        for turn in range(nodes_per_line):
            name, ready = f"node-{line}-{turn}", start + chance.uniform(50, 90)
            stop = ready + chance.uniform(1200, 1750)
            is_spot = chance.random() > 0.1
            fate = {}
            if is_spot and turn < nodes_per_line - 1:
                fate = {"preempted": True, chance.choice(["notice_at"] * 3 + ["last_heard_at"]): stop - 60}
            job.node(name, start, ready, stop, is_spot, replaces=before, zone=f"zone-{line % 3}", **fate)
            job.event("launch" if is_spot else "fallback", start, name)
            each = (stop - 60 - ready) / attempts_per_node
            for number in range(attempts_per_node):
                began = ready + number * each
                needs = {"task": f"stage_{number % 4}", "cpus": 4, "memory": 8 * GB, "queued_s": 60}
                peaks = {"peak_cpus": 3.8 - number % 4, "peak_memory": (number % 4 + 4) * GB}
                job.attempt(name, began, began + each * 0.95, saving_s=each / 50, **needs, **peaks)
            start, before = stop - 55, name
    return job
