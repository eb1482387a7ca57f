"""A process that loads Prefect once and forks the children, so that a new child takes milliseconds."""

import gc
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from prefect_spot.channel.messages import Boot

_NUMBER = 4
_FORK = 0  # any other request is the id of a child to wait for


class Zygote:
    """The node's handle. Calls block until the zygote has loaded."""

    def __init__(self, boot: str, folder: Path) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, boot, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                env={**os.environ, "DO_NOT_TRACK": "1"},
            )

    def wait_until_loaded(self) -> None:
        self._answer()

    def fork(self, wire: int, stdout: int, stderr: int) -> int:
        socket.send_fds(self._socket, [_FORK.to_bytes(_NUMBER)], [wire, stdout, stderr])
        return self._answer()

    def exit_code(self, pid: int) -> int:
        self._socket.sendall(pid.to_bytes(_NUMBER))
        return self._answer()

    def close(self) -> None:
        self._socket.close()
        self.process.wait()

    def _answer(self) -> int:
        data = self._socket.recv(_NUMBER, socket.MSG_WAITALL)
        if not data:
            raise RuntimeError("the process that starts tasks has ended; its error is above")
        return int.from_bytes(data, signed=True)


def _serve(boot: Boot, node: socket.socket) -> None:
    gc.disable()  # loading makes no garbage worth finding
    from prefect_spot.node import child

    child.preload()
    gc.freeze()  # keeps the loaded pages shared with the children
    gc.enable()
    os.nice(2)  # busy tasks must not starve the node's heartbeat
    node.sendall(bytes(_NUMBER))
    while True:
        request, descriptors, _, _ = socket.recv_fds(node, _NUMBER, 3)
        if not request:
            return
        if (pid := int.from_bytes(request)) != _FORK:
            answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        elif (answer := os.fork()) == 0:
            node.close()
            _become_child(boot, *descriptors)
        else:
            os.setpgid(answer, answer)
        for descriptor in descriptors:
            os.close(descriptor)
        node.sendall(answer.to_bytes(_NUMBER, signed=True))


def _become_child(boot: Boot, wire: int, stdout: int, stderr: int) -> NoReturn:
    from prefect_spot.node import child

    try:
        os.setpgid(0, 0)
        for descriptor, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(descriptor, standard)
            os.close(descriptor)
        os.set_inheritable(wire, False)
        child.Child(boot, socket.socket(fileno=wire)).serve()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    _serve(Boot.from_text(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
