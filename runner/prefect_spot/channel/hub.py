"""The flow's end of the channel: a Dask scheduler on a thread of its own."""

import asyncio
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import dask.config
from distributed import Scheduler, SchedulerPlugin, Security
from distributed.gc import disable_gc_diagnosis

from prefect_spot.channel.dask_setup import CONFIG, OP, quiet_logs
from prefect_spot.channel.messages import FromNode, ToNode

_TICK = 0.25
_configuring = threading.Lock()  # Dask's configuration is global


class Hub(SchedulerPlugin):
    """`on_message` gets None when a node's connection has closed. It must not block."""

    def __init__(self, security: Security, on_message: Callable[[str, FromNode | None], None]) -> None:
        quiet_logs()
        self._on_message = on_message
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._silences: dict[str, float] = {}
        started: Future[str] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._serve(security, started),), name="spot-hub", daemon=True
        )
        with _configuring, dask.config.set(CONFIG):
            self._thread.start()
            self.address = started.result()

    def send(self, node: str, message: ToNode) -> None:
        """A message to a node that has gone is dropped."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._send, node, pickle.dumps(message))

    def broadcast(self, message: ToNode) -> None:
        for node in list(self._addresses):
            self.send(node, message)

    def silences(self) -> dict[str, float]:
        """Seconds since each node's last heartbeat, less any time for which this process was stalled."""
        return self._silences

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join(10)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        if name := self._names.pop(worker, None):
            del self._addresses[name]
            self._on_message(name, None)

    async def _serve(self, security: Security, started: Future[str]) -> None:
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        try:
            self._scheduler = scheduler = Scheduler(
                protocol="tls",
                host="127.0.0.1",
                port=0,
                security=security,
                dashboard_address="127.0.0.1:0",
                plugins=[self],
                extensions={},
            )
            scheduler.http_server.stop()  # it asks for no credentials
            scheduler.stream_handlers[OP] = self._receive
            await scheduler
            disable_gc_diagnosis()  # its callback would swallow the exception that Prefect raises on SIGTERM
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(scheduler.address)
        watching = asyncio.create_task(self._watch())
        await self._stopping.wait()
        watching.cancel()
        await scheduler.close()

    async def _watch(self) -> None:
        last_seen: dict[str, float] = {}
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK)
            passed = min(time.monotonic() - before, 2 * _TICK)
            seen = {str(worker.name): worker.last_seen for worker in self._scheduler.workers.values()}
            self._silences = {
                name: self._silences[name] + passed if last_seen.get(name) == at else 0
                for name, at in seen.items()
            }
            last_seen = seen

    def _send(self, node: str, data: bytes) -> None:
        if node in self._addresses:
            self._scheduler.worker_send(self._addresses[node], {"op": OP, "data": data})

    def _receive(self, worker: str, data: bytes) -> None:
        if state := self._scheduler.workers.get(worker):
            if worker not in self._names:
                self._names[worker], self._addresses[str(state.name)] = str(state.name), worker
                self._scheduler.stream_comms[worker].interval = 0  # batching would only add latency
            self._on_message(self._names[worker], pickle.loads(data))
