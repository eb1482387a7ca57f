"""The task call that the current code belongs to, on a node or off one."""

import socket
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from prefect_spot.errors import UsageError
from prefect_spot.progress.attempt import Attempt, NodeInfo, Notice

Handler = TypeVar("Handler", bound=Callable[[Notice], object])


@dataclass
class Call:
    attempt: Attempt | None = None  # None where nothing is stored
    saves_by: str | None = None
    directory: Path | None = None
    asked_at: float | None = None
    is_task: bool = True

    def claim(self, way: str) -> None:
        """A task has one checkpoint, so it has one way of saving."""
        if self.is_task and self.saves_by == way == "resumable":
            raise UsageError(
                "resumable was called twice in one task, which has one checkpoint; "
                "loop once over all the items, or give the second loop a task of its own"
            )
        if self.is_task and self.saves_by not in (None, way):
            raise UsageError(
                "this task uses both resumable and checkpoint.save, but it has one checkpoint; use one of them"
            )
        self.saves_by = way


# A process runs one attempt at a time, and threads that the body starts belong to it too.
_on_node: Call | None = None
_by_context: dict[int, Call] = {}
_outside_tasks = Call(is_task=False)


@contextmanager
def running(attempt: Attempt) -> Iterator[None]:
    global _on_node
    _on_node = Call(attempt)
    try:
        yield
    finally:
        _on_node = None


def running_attempt() -> Attempt | None:
    return _on_node.attempt if _on_node else None


def current_call() -> Call:
    context = _task_run_context()
    if context is None:
        return _on_node or _outside_tasks
    if _on_node and _on_node.attempt and str(context.task_run.id) == _on_node.attempt.task_run_id:
        return _on_node
    if id(context) not in _by_context:
        _by_context[id(context)] = Call()
        weakref.finalize(context, _by_context.pop, id(context))
    return _by_context[id(context)]


def current_node() -> NodeInfo:
    """The node that runs this task. Off a node it is this machine, in the zone "local", not spot."""
    attempt = running_attempt()
    return attempt.node if attempt else NodeInfo(socket.gethostname(), "local", "local", spot=False)


def on_notice(handler: Handler) -> Handler:
    """Has `handler(notice)` called on another thread when this task's node gets its notice.

    It is for clean-up, not for saving. The notice has `.node` and `.seconds_left`.
    """
    if attempt := running_attempt():
        attempt.add_handler(handler)
    return handler


def _task_run_context() -> Any:
    # Without Prefect loaded there is no task, and no reason to spend a second on loading it.
    context = sys.modules.get("prefect.context")
    return context.TaskRunContext.get() if context else None
