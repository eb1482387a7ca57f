"""The two runners under test, each with its way of losing a node, and the Prefect server they share."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx


def wait_for(condition: Callable[[], Any], limit: float) -> Any:
    """The first true value, or None after `limit` seconds."""
    deadline = time.monotonic() + limit
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value or None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def prefect_server() -> Iterator[None]:
    """Enter it before Prefect is imported."""
    with tempfile.TemporaryDirectory() as home:
        port = free_port()
        os.environ.update(
            DO_NOT_TRACK="1",
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
            PREFECT_HOME=home,
            PREFECT_SPOT_HOME=f"{home}/spot",
            PREFECT_API_URL=f"http://127.0.0.1:{port}/api",
            PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
            DASK_LOGGING__DISTRIBUTED="critical",
        )
        server = _spawn("prefect", "server", "start", "--no-ui", "--host", "127.0.0.1", "--port", str(port))

        def is_up() -> bool:
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/api/health").is_success
            return False

        try:
            assert wait_for(is_up, 120), "the Prefect server did not start"
            yield
        finally:
            server.kill()
            server.wait()


class Spot:
    name = "prefect-spot"

    def __init__(self, nodes: int) -> None:
        from prefect_spot import Pool, SpotTaskRunner

        self.runner = SpotTaskRunner(Pool(backend="emulator", machine_types=["small"], max_nodes=nodes))

    def give_notice(self, entry: dict[str, Any]) -> None:
        from prefect_spot.cli.machines import preempt

        preempt(entry["node"], silent=False)

    def silence(self, entry: dict[str, Any]) -> None:
        from prefect_spot.cli.machines import preempt

        preempt(entry["node"], silent=True)

    def close(self) -> None: ...


class Dask:
    """Single-threaded workers with Dask's defaults. A new one is started the moment that one is to go."""

    name = "prefect-dask"

    def __init__(self, nodes: int) -> None:
        from prefect_dask import DaskTaskRunner

        logging.getLogger("distributed.client").disabled = True  # it mourns a scheduler that we end
        port = str(free_port())
        self._address = f"tcp://127.0.0.1:{port}"
        self._processes = [_spawn("distributed.cli.dask_scheduler", "--port", port, *_LOOPBACK)]
        for _ in range(nodes):
            self._add_worker()
        self.runner = DaskTaskRunner(address=self._address)

    def give_notice(self, entry: dict[str, Any]) -> None:
        self._add_worker()
        os.kill(entry["pid"], signal.SIGKILL)  # it cannot save, so the sooner it starts again the better

    def silence(self, entry: dict[str, Any]) -> None:
        self._add_worker()
        os.kill(entry["pid"], signal.SIGSTOP)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def _add_worker(self) -> None:
        worker = ("distributed.cli.dask_worker", self._address, "--no-nanny", "--nthreads", "1")
        self._processes.append(_spawn(*worker, *_LOOPBACK))


_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def _spawn(*arguments: str) -> subprocess.Popen[bytes]:
    quiet = subprocess.DEVNULL
    return subprocess.Popen([sys.executable, "-m", *arguments], stdout=quiet, stderr=quiet)
