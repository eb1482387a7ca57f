"""Refuses loops that would give a wrong result after a preemption, because they keep work outside `state`."""

import inspect
from array import array
from collections import deque
from types import FrameType
from typing import Any

from prefect_spot.errors import UsageError
from prefect_spot.progress.bytecode import Loop, loop_at
from prefect_spot.progress.state import State

_CONTAINERS = (list, dict, set, deque, bytearray, array)
_PROGRESS_BARS = ("tqdm", "rich")  # they pass on each item as it comes


class Guard:
    """Checks the `for` statement in `frame`: before its first item, and then whenever it is asked to."""

    def __init__(self, frame: FrameType, loop: Loop, state: State) -> None:
        self._frame = frame
        self._loop = loop
        # A closure's variable counts only if it is assigned, or belongs to the function that called this one.
        callers = frame.f_back.f_code.co_cellvars if frame.f_back and state.is_stored else ()
        foreign = set(frame.f_code.co_freevars) - loop.carried - set(callers)
        before = {name: value for name, value in frame.f_locals.items() if name not in foreign}
        unsaved = {name: value for name, value in before.items() if not state.holds(value)}
        for name, value in unsaved.items():
            self._check_unsaved(name, value)
        # Only running shows whether `x += y` makes a new object, and what a variable of the loop's own names.
        self._held = {name: before[name] for name in loop.carried & before.keys()}
        self._outer = {name: unsaved[name] for name in (loop.read_after - loop.assigned) & unsaved.keys()}
        self._state = state
        self._checks = 0

    def check(self) -> None:
        self._checks += 1
        for name, value in self._held.items():
            if self._frame.f_locals.get(name) is not value:
                raise _slip(
                    self._frame,
                    f'the loop assigns a new object to "{name}", but state still holds the old one; '
                    f'change it in place, or keep it in a dict and assign to state["{name}"]',
                )
        if self._checks.bit_count() == 1:  # ever more seldom, since it reads whole containers
            for name in (self._loop.assigned_into | self._loop.mutated) & self._loop.assigned:
                if (changed := self._frame.f_locals.get(name)) is not None and not self._state.holds(changed):
                    self._check_part(changed)

    def _check_unsaved(self, name: str, value: object) -> None:
        loop = self._loop
        if name in loop.carried:
            raise _slip(
                self._frame,
                f'"{name}" is carried from item to item but is not in state, so a preemption would reset it; '
                f'write state = {{"{name}": ...}}, pass state=state, and use state["{name}"] in the loop',
            )
        is_changed = name in loop.assigned_into or (name in loop.mutated and isinstance(value, _CONTAINERS))
        if is_changed and name not in loop.assigned:
            raise self._unsaved_change(name)
        if name in loop.used - loop.assigned and _is_plain_iterator(value):
            raise _slip(
                self._frame,
                f'the loop takes from the iterator "{name}", which would start again after a preemption; '
                "zip it into the items beforehand, or keep a counter in state",
            )

    def _check_part(self, changed: object) -> None:
        for name, outer in self._outer.items():
            parts = (
                outer.values()
                if isinstance(outer, dict)
                else outer
                if isinstance(outer, list | tuple)
                else ()
            )
            if changed is outer or any(part is changed for part in parts):
                raise self._unsaved_change(name)

    def _unsaved_change(self, name: str) -> UsageError:
        return _slip(
            self._frame,
            f'the loop changes "{name}", which is not in state, so a preemption would lose that; '
            f"pass state={name}, or add it to the tuple that you pass as state",
        )


def guard_loops(frame: FrameType | None, state: State) -> list[Guard] | None:
    """Guards the `for` statement that asks for an item, and those that any generators on the way yield to.

    None if the items go elsewhere, as into a list or a buffer: such a consumer has to get them all again.
    """
    guards = []
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PROGRESS_BARS:
            loop = loop_at(frame.f_code, frame.f_lasti)
            if loop is None or not all(_is_harmless(frame, name) for name in _wrappers(frame, loop)):
                return None
            guards.append(Guard(frame, loop, state))
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return guards or None
        frame = frame.f_back
    return None


def _wrappers(frame: FrameType, loop: Loop) -> list[str]:
    """The names in the `for` statement's iterable that come before `resumable`."""
    if frame.f_code.co_name == "<genexpr>":
        return [".0"]
    names = list(loop.iterable_names)
    ours = [getattr(_value(frame, name), "__name__", None) in ("resumable", "prefect_spot") for name in names]
    return names[: ours.index(True)] if True in ours else names


def _is_harmless(frame: FrameType, name: str) -> bool:
    """Iterators written in C have no frame to look at."""
    value = _value(frame, name)
    value = getattr(value, "iterable", value) if type(value).__module__.startswith(_PROGRESS_BARS) else value
    kind = value if isinstance(value, type) else type(value)
    if kind in (enumerate, zip):
        raise _slip(
            frame,
            f"{kind.__name__}() around resumable would start again from its first item after a preemption; "
            f"write resumable(list({kind.__name__}(...))) instead",
        )
    is_itertools = inspect.ismodule(value) and value.__name__ == "itertools"
    return not (is_itertools or kind.__module__ == "itertools")


def _value(frame: FrameType, name: str) -> Any:
    return next(
        (scope[name] for scope in (frame.f_locals, frame.f_globals, frame.f_builtins) if name in scope), None
    )


def _is_plain_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__") and type(value).__module__ in ("builtins", "itertools")


def _slip(frame: FrameType, words: str) -> UsageError:
    return UsageError(f"resumable in {frame.f_code.co_name}: {words}")
