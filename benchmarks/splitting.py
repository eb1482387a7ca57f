"""`sharded_map` beside `multiprocessing.Pool.map`: a million small items on two workers that are already up."""

import hashlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

from sides import prefect_server, wait_for

ITEMS = 1_000_000
WORKERS = 2
ROUNDS = 3


def square(number: int) -> int:
    return number * number


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def total(row: dict[str, int]) -> int:
    return row["count"] * row["price"]


def collatz(number: int) -> int:
    for _ in range(100):
        number = 3 * number + 1 if number % 2 else number // 2
    return number


CASES: dict[str, tuple[Callable[[Any], Any], Callable[[int], Any]]] = {
    "square a number": (square, int),
    "SHA-256 of a string": (fingerprint, "item {}".format),
    "100 steps of arithmetic": (collatz, int),
    "multiply two fields of a dict": (total, lambda number: {"count": number, "price": 3}),
}


def timed(mapper: Callable[..., list[Any]], fn: Callable[[Any], Any], items: list[Any]) -> float:
    began = time.perf_counter()
    results = mapper(fn, items)
    seconds = time.perf_counter() - began
    assert len(results) == len(items) and results[::1000] == [fn(item) for item in items[::1000]]
    return seconds


def main() -> None:
    # The pool forks before this process has threads.
    with multiprocessing.Pool(WORKERS) as pool, prefect_server():
        from prefect import flow

        from prefect_spot import Pool, SpotTaskRunner, current_node, sharded_map

        def node_name(_: object) -> str:
            time.sleep(0.1)
            return current_node().name

        def settle() -> None:
            """Waits for both nodes, and for the server to take in the last round's task runs."""
            assert wait_for(lambda: len(set(sharded_map(node_name, range(WORKERS)))) == WORKERS, 30)
            time.sleep(1)

        nodes = Pool(backend="emulator", machine_types=["small"], min_nodes=WORKERS, max_nodes=WORKERS)

        @flow(task_runner=SpotTaskRunner(nodes))
        def compare() -> None:
            began = time.perf_counter()
            sharded_map(square, [1])
            print(f"first result, with the job's and a node's start: {time.perf_counter() - began:.1f} s")
            print(f"{'items a second':32}{'sharded_map':>12}{'Pool.map':>12}{'ratio':>7}")
            for name, (fn, make) in CASES.items():
                items, ours, theirs = [make(number) for number in range(ITEMS)], [], []
                for _ in range(ROUNDS):
                    settle()
                    theirs.append(timed(pool.map, fn, items))
                    ours.append(timed(sharded_map, fn, items))
                speed, rival = (ITEMS / statistics.median(each) for each in (ours, theirs))
                print(f"{name:32}{speed:12,.0f}{rival:12,.0f}{speed / rival:7.2f}", flush=True)

        compare()


if __name__ == "__main__":
    main()
