"""Refuses loops that would give a wrong result after a preemption, because they keep work outside `state`."""

import inspect
from array import array
from collections import deque
from types import FrameType

from prefect_spot.errors import UsageError
from prefect_spot.progress.bytecode import Loop, loop_at
from prefect_spot.progress.state import State

_CONTAINERS = (list, dict, set, deque, bytearray, array)


class Guard:
    """Checks the `for` statement in `frame` before its first item."""

    def __init__(self, frame: FrameType, loop: Loop, state: State) -> None:
        self._frame = frame
        if loop.wrapper in ("enumerate", "zip"):
            raise self._slip(
                f"{loop.wrapper}() around resumable would start again from its first item after a preemption; "
                f"write resumable(list({loop.wrapper}(...))) instead"
            )
        before = {
            name: value for name, value in frame.f_locals.items() if name not in frame.f_code.co_freevars
        }
        unsaved = {name: value for name, value in before.items() if not state.holds(value)}
        for name in sorted(loop.carried & unsaved.keys()):
            raise self._slip(
                f'"{name}" is carried from item to item but is not in state, so a preemption would reset it; '
                f'write state = {{"{name}": ...}}, pass state=state, and use state["{name}"] in the loop'
            )
        for name, value in unsaved.items():
            if name in loop.assigned_into or (name in loop.mutated and isinstance(value, _CONTAINERS)):
                raise self._slip(
                    f'the loop changes "{name}", which is not in state, so a preemption would lose that; '
                    f"pass state={name}, or add it to the tuple that you pass as state"
                )
        # Only running shows whether `x += y` changes the object in the state or makes a new one.
        self._held = {name: before[name] for name in loop.carried & before.keys()}

    def check(self) -> None:
        for name, value in self._held.items():
            if self._frame.f_locals.get(name) is not value:
                raise self._slip(
                    f'the loop assigns a new object to "{name}", but state still holds the old one; '
                    f'change it in place, or keep it in a dict and assign to state["{name}"]'
                )

    def _slip(self, words: str) -> UsageError:
        return UsageError(f"resumable in {self._frame.f_code.co_name}: {words}")


def guard_loop(frame: FrameType, state: State) -> Guard | None:
    """Guards the `for` statement that `frame`, or a caller beyond wrapping generators, is running.

    None if the items go elsewhere, as into a list: such a consumer has to get them all again.
    """
    while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:
        frame = frame.f_back
    loop = loop_at(frame.f_code, frame.f_lasti)
    return Guard(frame, loop, state) if loop else None
