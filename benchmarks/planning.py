"""How long one planning step takes with a large fleet and a long queue, and at ten times that size.

`--no-gc` leaves out the pauses of Python's garbage collector.
"""

import gc
import itertools
import random
import statistics
import sys
import time
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table

from prefect_spot.market import MachineType, Needs, Offer, Terms
from prefect_spot.planning import actions, events
from prefect_spot.planning.planner import Planner
from prefect_spot.planning.state import Rules, Strategy

GB = 10**9
TYPES = [MachineType(f"c{cpus}", cpus, 4 * GB * cpus) for cpus in (2, 4, 8, 16)] + [
    MachineType("g", 8, 64 * GB, 2)
]
ZONES = tuple(f"zone-{letter}" for letter in "abcdef")
NEEDS = [Needs(cpus, memory * GB) for cpus in (1, 2, 4, 8) for memory in (0, 2, 6, 12, 24)]
NEEDS += [Needs(2, gpus=1), Needs(2, spot=False)]
STEPS = 60


class Fleet:
    """Answers the planner at once, except that nodes take 30 steps to boot."""

    def __init__(self, nodes: int, strategy: Strategy) -> None:
        self.random = random.Random(nodes)
        rules = Rules(
            Terms(120), ZONES, tuple(each.name for each in TYPES), 0, nodes, strategy, 20, budget=1e9
        )
        self.planner = Planner(rules)
        self.now = 0.0
        self.news: list[events.Event] = [events.OffersSeen(list(self._offers()))]
        self.booting: list[tuple[float, str]] = []
        self.numbers = itertools.count()

    def submit(self, count: int) -> None:
        for _ in range(count):
            self.news.append(events.TaskWaiting(next(self.numbers), "task", self.random.choice(NEEDS)))

    def step(self) -> float:
        self.now += 1
        while self.booting and self.booting[0][0] <= self.now:
            self.news.append(events.NodeReady(self.booting.pop(0)[1]))
        news, self.news = self.news, []
        began = time.perf_counter()
        decided = self.planner.step(self.now, news)
        took = time.perf_counter() - began
        for action in decided:
            match action:
                case actions.Launch():
                    self.news.append(events.NodeLaunched(action.node))
                    self.booting.append((self.now + 30, action.node))
                case actions.Remove():
                    self.news.append(events.NodeRemoved(action.node, cost=0))
                case actions.Drain() if node := self.planner.state.tasks[action.task].node:
                    self.news.append(events.TaskLeft(action.task, node.name))
        return took

    def churn(self) -> None:
        """Tasks end on 5% of the nodes, as many arrive, and 0.2% of the nodes get a notice."""
        busy = [node for node in self.planner.state.nodes.values() if node.tasks]
        for node in self.random.sample(busy, len(busy) // 20):
            self.news.append(events.TaskEnded(next(iter(node.tasks)), succeeded=True))
            self.submit(1)
        for node in self.random.sample(busy, len(busy) // 500):
            self.news.append(events.NoticeGiven(node.name, 120))

    def _offers(self) -> Iterable[Offer]:
        for size, zone in itertools.product(TYPES, ZONES):
            price = 0.04 * size.cpus + size.gpus
            yield Offer(size, zone, True, price * self.random.uniform(0.25, 0.4), price)
            yield Offer(size, zone, False, price, price)


def measure(nodes: int, strategy: Strategy) -> list[str]:
    fleet = Fleet(nodes, strategy)
    fleet.submit(100 * nodes)
    fleet.step()
    growing = [fleet.step()]
    while fleet.booting or len(fleet.planner.state.nodes) < nodes:
        growing.append(fleet.step())
    fleet.submit(100 * nodes - sum(map(len, fleet.planner.state.waiting.values())))
    fleet.step()
    working = []
    for _ in range(STEPS):
        fleet.churn()
        working.append(fleet.step())
    return [
        f"{1000 * statistics.median(times):.0f} ({1000 * max(times):.0f})" for times in (growing, working)
    ]


def main() -> None:
    if "--no-gc" in sys.argv:
        gc.disable()
    table = Table(
        "nodes", "waiting tasks", "strategy", "growing", "working", title="ms a step: median (longest)"
    )
    sizes: list[tuple[int, Strategy]] = [
        (1000, "cost"),
        (1000, "balanced"),
        (1000, "priority"),
        (10_000, "cost"),
    ]
    for nodes, strategy in sizes:
        table.add_row(f"{nodes:,}", f"{100 * nodes:,}", strategy, *measure(nodes, strategy))
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
