"""A task's place with the fleet. All that concerns the task reaches its own thread through the inbox."""

import queue
from dataclasses import dataclass, field

from prefect_spot.channel.messages import Code, Told
from prefect_spot.planning.actions import Abort, Drain, Fail, Interrupt


@dataclass(frozen=True)
class Granted:
    node: str
    time_between_losses: float


@dataclass(frozen=True)
class Cancelled: ...


Mail = Granted | Told | Drain | Interrupt | Fail | Abort | Cancelled


@dataclass(eq=False)
class Ticket:
    id: int
    code: Code
    inbox: queue.SimpleQueue[Mail] = field(default_factory=queue.SimpleQueue)
