"""Reads from a `for` statement's bytecode what it does to its function's variables.

Bytecode, because a node has no source for code from a notebook.
"""

import dis
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_GOTOS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_COMPREHENSION_STEPS = {"LIST_APPEND", "SET_ADD", "MAP_ADD"}
_CHANGES = {"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR"}
_MUTATORS = {
    *("add", "append", "appendleft", "discard", "extend", "extendleft", "insert"),
    *("pop", "popitem", "popleft", "remove", "setdefault", "subtract", "update"),
}


@dataclass(frozen=True)
class Loop:
    iterable_names: tuple[str, ...]  # in the expression after `in`, from the left
    used: frozenset[str]
    assigned: frozenset[str]
    carried: frozenset[str]  # assigned by one turn, and read by a later one or after the loop
    assigned_into: frozenset[str]  # as in `name[key] = ...` or `name.field += ...`
    mutated: frozenset[str]  # as in `name.append(...)`
    read_after: frozenset[str]


@lru_cache(maxsize=256)
def loop_at(code: CodeType, offset: int) -> Loop | None:
    """The `for` statement that asks for an item at this offset; None if something else does."""
    flow = _Flow(code)
    steps = flow.steps
    head = max(index for index, step in enumerate(steps) if step.offset <= offset)
    if steps[head].opname != "FOR_ITER":
        return None
    start = max(index for index in range(head) if steps[index].opname != "EXTENDED_ARG")
    onward = _reach([head + 1], lambda index: flow.next[index] | flow.handler[index], stop={start})
    body = onward & _reach([head], flow.previous.__getitem__, stop={start})
    if any(steps[i].opname in _COMPREHENSION_STEPS and head in flow.next[i + 1] for i in body):
        return None

    def is_read_first(name: str) -> bool:
        def ways_on(index: int) -> set[int]:
            if name in _stores(steps[index]):
                return set()
            return flow.next[index] | (flow.handler[index] & body)

        return any(
            name in _loads(steps[i]) and name not in _stores(steps[i]) for i in _reach([head + 1], ways_on)
        )

    def loaded(indexes: Iterable[int]) -> frozenset[str]:
        return frozenset(name for index in indexes for name in _loads(steps[index]))

    assigned = frozenset(name for index in body for name in _stores(steps[index]))
    is_method = [step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _MUTATORS for step in steps]
    return Loop(
        iterable_names=flow.names_in(start - 1),
        used=loaded(body),
        assigned=assigned,
        carried=frozenset(filter(is_read_first, assigned)),
        assigned_into=frozenset(filter(None, (flow.base(i) for i in body if steps[i].opname in _CHANGES))),
        mutated=frozenset(filter(None, (flow.base(i - 1) for i in body if is_method[i]))),
        read_after=loaded(onward - body),
    )


class _Flow:
    """Which instruction can follow which, by index."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.steps = steps = list(bytecode)
        index_of = {step.offset: index for index, step in enumerate(steps)}
        self.next: dict[int, set[int]] = defaultdict(set)
        self.handler: dict[int, set[int]] = defaultdict(set)
        self.previous: dict[int, set[int]] = defaultdict(set)
        for index, step in enumerate(steps):
            if step.opcode in dis.hasjrel:
                self.next[index].add(index_of[step.argval])
            if step.opname not in _ENDS | _GOTOS and index + 1 < len(steps):
                # An inner loop is taken to run at least once.
                enters_loop = step.opname == "GET_ITER" and steps[index + 1].opname == "FOR_ITER"
                self.next[index].add(index + 2 if enters_loop else index + 1)
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            target = index_of[entry.target]
            if steps[target + 1].opname != "WITH_EXCEPT_START":  # few `with` blocks swallow an exception
                for offset in range(entry.start, entry.end, 2):
                    if offset in index_of:
                        self.handler[index_of[offset]].add(target)
        for index in range(len(steps)):
            for successor in self.next[index] | self.handler[index]:
                self.previous[successor].add(index)

    def base(self, index: int) -> str | None:
        """The name that an instruction's expression starts with: `a` in `a.b[c]`."""
        if names := _names_read(self.steps[index]):
            return names[-1]
        if (first := self._start_of(index)) is not None:
            return _names_read(self.steps[first])[0]
        # Python 3.13 joins two loads into one instruction, which keeps only the first one's place.
        line = (
            step for step in reversed(self.steps[:index]) if _place(step)[0] == _place(self.steps[index])[0]
        )
        return next((step.argval[1] for step in line if len(_loads(step)) == 2), None)

    def names_in(self, index: int) -> tuple[str, ...]:
        """All the names in the expression that this instruction completes."""
        first = self._start_of(index)
        steps = self.steps[index if first is None else first : index + 1]
        return tuple(name for step in steps for name in _names_read(step))

    def _start_of(self, index: int) -> int | None:
        place = _place(self.steps[index])
        earlier = reversed(range(index))
        return next(
            (i for i in earlier if _place(self.steps[i]) == place and _names_read(self.steps[i])), None
        )


def _place(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _names_read(step: dis.Instruction) -> list[str]:
    return [step.argval] if step.opname == "LOAD_GLOBAL" else _loads(step)


def _reach(first: Iterable[int], ways_on: Callable[[int], set[int]], stop: Iterable[int] = ()) -> set[int]:
    pending = list(first)
    seen = {*pending, *stop}
    while pending:
        fresh = ways_on(pending.pop()) - seen
        seen |= fresh
        pending += fresh
    return seen - set(stop)


def _loads(step: dis.Instruction) -> list[str]:
    if step.opname == "STORE_FAST_LOAD_FAST":
        return [step.argval[1]]
    is_load = (
        step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_NAME"))
        and "CLEAR" not in step.opname
    )
    return _names(step) if is_load else []


def _stores(step: dis.Instruction) -> list[str]:
    if step.opname == "STORE_FAST_LOAD_FAST":
        return [step.argval[0]]
    return _names(step) if step.opname.startswith(("STORE_FAST", "STORE_DEREF", "STORE_NAME")) else []


def _names(step: dis.Instruction) -> list[str]:
    return list(step.argval) if isinstance(step.argval, tuple) else [step.argval]
