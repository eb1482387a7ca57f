"""What a node costs, and what the same work would have cost on demand."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from prefect_spot.backend import Backend, Machine
from prefect_spot.ledger.tables import AttemptRow, NodeRow
from prefect_spot.market import Terms


def node_cost(machine: Machine, prices: Sequence[tuple[float, float]], terms: Terms, now: float) -> float:
    """Dollars so far. `prices` begins with the one in force at the node's start."""
    life = ((machine.ended_at or now) - machine.started_at) * terms.speed
    if machine.spot and machine.preempted and life < terms.free_if_preempted_within:
        return 0
    held = terms.first_price_holds_for if machine.spot else 0
    changes = [min(life, max(held, (at - machine.started_at) * terms.speed)) for at, _ in prices[1:]]
    spans = zip([0, *changes], [*changes, life], prices, strict=True)
    used = sum((end - start) * price for start, end, (_, price) in spans)
    return (used + max(0, terms.minimum_bill - life) * prices[0][1]) / 3600


def settled(backend: Backend, machine: Machine, now: float) -> dict[str, Any]:
    """The fields of a node's row that the provider's report decides."""
    key = (machine.machine_type, machine.zone, machine.spot)
    prices = backend.price_history(key, machine.started_at)
    return {
        "started_at": machine.started_at,
        "ended_at": machine.ended_at or (now if machine.state == "gone" else None),
        "preempted": machine.preempted,
        "cost_usd": node_cost(machine, prices, backend.terms, now),
    }


def on_demand_cost(nodes: Sequence[NodeRow], lost: Sequence[AttemptRow], terms: Terms, now: float) -> float:
    """Had no node been taken back, one on-demand node would have done the work of each line of replacements.

    So a line is charged one boot, no overlap, no wait for a silent node, and no repeated work.
    """
    bought = sorted((node for node in nodes if node.started_at), key=lambda node: node.ordered_at)
    repeated: dict[str, float] = defaultdict(float)
    for attempt in lost:
        repeated[attempt.node] += attempt.lost_work_s
    first: dict[str, NodeRow] = {}
    counted_until: dict[str, float] = {}
    seconds: dict[str, float] = defaultdict(float)
    dollar_seconds = 0.0
    for node in bought:
        line = first[node.name] = first.get(node.replaces or "", node)
        began = node.started_at if line is node else node.ready_at
        start = max(began or math.inf, counted_until.get(line.name, 0))
        end = node.last_heard_at or node.ended_at or now
        counted_until[line.name] = max(end, counted_until.get(line.name, 0))
        useful = max(0, end - start - repeated[node.name]) * terms.speed
        seconds[line.name] += useful
        dollar_seconds += useful * node.on_demand_price
    minimums = (
        max(0, terms.minimum_bill - used) * first[name].on_demand_price for name, used in seconds.items()
    )
    return (dollar_seconds + sum(minimums)) / 3600
