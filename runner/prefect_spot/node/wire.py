"""Messages on the socket between a node and its child: pickles, each after its length."""

import asyncio
import pickle
import socket
import threading
from typing import Any

_LENGTH = 8


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_LENGTH) + data


async def read_frame(reader: asyncio.StreamReader) -> Any:
    """None once the other end has gone."""
    try:
        return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH))))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


class Wire:
    """The blocking end. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.RLock()

    def send(self, message: object) -> None:
        with self._sending:
            self._socket.sendall(frame(message))

    def receive(self) -> Any:
        """None once the other end has gone."""
        data = self._read(int.from_bytes(self._read(_LENGTH)))
        return pickle.loads(data) if data else None

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                piece = self._socket.recv(size - len(data))
            except ConnectionError:
                piece = b""
            if not piece:
                return bytearray()
            data += piece
        return data
