"""Sends a child's logs, events and API calls home, so that a node needs no route or key to Prefect's API."""

import asyncio
import logging
import pickle
from functools import partialmethod

import httpx
from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient
from prefect.events import Event
from prefect.events.worker import EventsWorker, ProcessPoolForwardingEventsClient

from prefect_spot.channel.messages import Emitted, Logged
from prefect_spot.node.home_line import HomeLine

# Never dialled: requests for it go into the channel.
API_ORIGIN = "http://flow-process.localhost"


def install(line: HomeLine, log_levels: dict[str, int]) -> None:
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        if isinstance(logger, logging.Logger) and (
            logger is logging.root or logger.name.startswith("prefect")
        ):
            logger.handlers.clear()
            logger.propagate = True
    logging.root.addHandler(_LogRelay(line))
    for name, level in log_levels.items():
        logging.getLogger(name).setLevel(level)
    logging.getLogger("EventsWorker").setLevel(logging.ERROR)  # it warns each time that it is drained
    EventsWorker.set_client_override(ProcessPoolForwardingEventsClient, event_queue=_EventQueue(line))
    for client in (PrefectHttpxSyncClient, PrefectHttpxAsyncClient):
        client.__init__ = partialmethod(client.__init__, mounts={API_ORIGIN: _ApiRelay(line)})  # type: ignore


class _LogRelay(logging.Handler):
    def __init__(self, line: HomeLine) -> None:
        super().__init__()
        self._line = line

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
            if not self._line.is_open:
                logging.StreamHandler().emit(record)
            fields = {**vars(record), "msg": text, "args": None, "exc_info": None, "exc_text": None}
            fields["stack_info"] = None  # it is in the text
            plain = (type(None), bool, int, float, str)
            self._line.send(Logged({k: v if type(v) in plain else str(v) for k, v in fields.items()}))
        except Exception:
            self.handleError(record)


class _EventQueue:
    def __init__(self, line: HomeLine) -> None:
        self._line = line

    def put(self, item: tuple[str, Event]) -> None:
        self._line.send(Emitted(item[1].model_dump_json()))


class _ApiRelay(httpx.BaseTransport, httpx.AsyncBaseTransport):
    def __init__(self, line: HomeLine) -> None:
        self._line = line

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return _response(self._line.ask("api", _question(request, request.read())).result())

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        question = _question(request, await request.aread())
        return _response(await asyncio.wrap_future(self._line.ask("api", question)))


def _question(request: httpx.Request, content: bytes) -> bytes:
    return pickle.dumps((request.method, request.url.raw_path.decode(), content))


def _response(answer: bytes) -> httpx.Response:
    status, headers, content = pickle.loads(answer)
    return httpx.Response(status, headers=headers, content=content)
