"""A node's end of the channel: a Dask worker."""

import pickle
from collections.abc import Callable
from pathlib import Path

import dask.config
from distributed import Worker

from prefect_spot.channel.dask_setup import CONFIG, OP, load_credentials, quiet_logs
from prefect_spot.channel.messages import Boot, FromNode, ToNode
from prefect_spot.store.objects import Store


class Uplink:
    def __init__(self, boot: Boot, folder: Path, on_message: Callable[[ToNode], None]) -> None:
        quiet_logs()
        dask.config.set(CONFIG)
        self._worker = Worker(
            boot.scheduler,
            name=boot.name,
            security=load_credentials(Store(boot.store), boot.credentials),
            protocol="tls",
            host="127.0.0.1",  # nobody dials a node: all goes over the connection that it opens
            dashboard_address="127.0.0.1:0",
            nthreads=1,
            memory_limit=0,
            local_directory=str(folder),
            extensions={},
        )
        self._worker.stream_handlers[OP] = lambda data: on_message(pickle.loads(data))
        self._worker.batched_stream.interval = 0

    async def connect(self) -> None:
        await self._worker
        self._worker.http_server.stop()  # it asks for no credentials

    def send(self, message: FromNode) -> None:
        self._worker.batched_send({"op": OP, "data": pickle.dumps(message)})
