"""prefect-spot beside prefect-dask: what a preemption costs, and how many tasks a second each can run.

Both run the same flows against one real Prefect server. Give measures by name to run only those.
"""

import itertools
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from sides import Dask, Spot, prefect_server, wait_for

from prefect_spot import current_node, resumable

Side = Spot | Dask
ITEM_SECONDS = 0.05
ITEMS_BEFORE = 60  # done on each node before it is taken
PATIENCE = 90


def note(folder: Path, **entry: Any) -> None:
    with (folder / "log").open("a") as file:
        print(
            json.dumps(entry | {"at": time.time(), "pid": os.getpid(), "node": current_node().name}),
            file=file,
        )


def short_work(folder: Path, number: int) -> int:
    note(folder, finished=number)
    return number


def long_work(folder: Path, *_: object) -> None:
    for item in resumable(range(100_000)):
        if (folder / "stop").exists():
            return
        note(folder, item=item)
        time.sleep(ITEM_SECONDS)


class Run:
    """Ten short tasks, then a long one that takes their results, on one node."""

    def __init__(self, side: Side, folder: Path) -> None:
        from prefect import flow, task

        @flow(task_runner=side.runner)
        def work() -> None:
            short = [task(short_work).submit(folder, number) for number in range(10)]
            task(long_work).submit(folder, *short).result()

        def run() -> None:
            with suppress(Exception):
                work()

        self._folder = folder
        self.thread = threading.Thread(target=run, daemon=True)
        self.thread.start()

    def entries(self, key: str) -> list[dict[str, Any]]:
        log = self._folder / "log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [entry for entry in map(json.loads, lines) if key in entry]

    def at_work(
        self, not_in: dict[str, Any] | None = None, items: int = ITEMS_BEFORE
    ) -> dict[str, Any] | None:
        """The newest entry, once another process than that one has done so many items."""

        def newest() -> dict[str, Any] | None:
            entries = self.entries("item")
            own = [entry for entry in entries if entry["pid"] == entries[-1]["pid"]]
            return own[-1] if len(own) >= items and (not not_in or own[-1]["pid"] != not_in["pid"]) else None

        wait_for(lambda: newest() or not self.thread.is_alive(), PATIENCE)
        return newest()


@contextmanager
def running(side: Side) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as folder:
        run = Run(side, Path(folder))
        yield run
        Path(folder, "stop").touch()
        run.thread.join(10)


def notices(kind: type[Side], rounds: int = 8) -> dict[str, str]:
    with closing(kind(1)) as side, running(side) as run:
        entry, survived = run.at_work(), 0
        while entry and survived < rounds:
            side.give_notice(entry)
            survived += bool(entry := run.at_work(not_in=entry))
        entries, finished = run.entries("item"), len(run.entries("finished"))
    moves = [(old, new) for old, new in itertools.pairwise(entries) if old["pid"] != new["pid"]]
    pauses = [max(0, new["at"] - old["at"] - ITEM_SECONDS) for old, new in moves]
    repeated = max(old["item"] + 1 - new["item"] for old, new in moves)
    return {
        "Items repeated after a notice, at most": f"{repeated}",
        "Pause after a notice, median (longest)": f"{statistics.median(pauses):.2f} s ({max(pauses):.2f} s)",
        "Of 10 finished tasks, runs repeated": f"{finished - 10}",
        f"Preemptions survived, of {rounds}": f"{survived}",
    }


def silence(kind: type[Side]) -> dict[str, str]:
    with closing(kind(1)) as side, running(side) as run:
        old = run.at_work()
        assert old is not None
        side.silence(old)
        began = time.time()
        new = run.at_work(not_in=old, items=1)
    return {
        "Silent loss, until the task runs again": f"{new['at'] - began:.1f} s"
        if new
        else f"over {PATIENCE} s"
    }


def throughput(kind: type[Side]) -> dict[str, str]:
    from prefect import flow, task

    count = 1000 if kind is Spot else 300  # the rate is what counts, and 300 take prefect-dask half a minute

    @task
    def nothing(number: int) -> int:
        return number

    @task
    def linger(_: int) -> int:
        time.sleep(0.5)
        return os.getpid()

    with closing(kind(2)) as side:

        @flow(task_runner=side.runner)
        def many() -> float:
            while len(set(linger.map(range(4)).result())) < 2:  # until both nodes are up
                pass
            began = time.perf_counter()
            assert nothing.map(range(count)).result() == list(range(count))
            return count / (time.perf_counter() - began)

        return {"No-op tasks a second, two nodes": f"{many():.0f}"}


# Throughput is last: the server takes a while to catch up with it.
MEASURES: dict[str, Callable[[type[Side]], dict[str, str]]] = {
    measure.__name__: measure for measure in (notices, silence, throughput)
}


def main() -> None:
    table = Table("", Spot.name, Dask.name)
    with prefect_server():
        for name in sys.argv[1:] or MEASURES:
            print(f"measuring {name}", file=sys.stderr)
            theirs, ours = MEASURES[name](Dask), MEASURES[name](Spot)
            for label in ours:
                table.add_row(label, ours[label], theirs[label])
        Console(width=110).print(table)
    sys.stdout.flush()
    os._exit(0)  # a flow whose Dask worker was frozen is still waiting for it


if __name__ == "__main__":
    main()
