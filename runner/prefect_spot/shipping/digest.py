"""Digests of values and code that are equal in every process, which pickles are not."""

import copyreg
import dis
import marshal
import pickle
import sys
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from prefect_spot.shipping.origins import import_root, is_project
from prefect_spot.shipping.project import project_files

_ATOMS = {type(None), bool, int, float, complex, str, bytes, type(...)}
_METHODS = (FunctionType, classmethod, staticmethod, property, cached_property)


class Unstable(Exception):
    """A value that has no digest."""


class Digester:
    """Digests by value. Project functions count with the helpers and globals that they use.

    It remembers what it has seen, so use one for values that do not change meanwhile.
    `stand_in` may give a text to count in an object's place.
    """

    def __init__(self, stand_in: Callable[[object], str | None] = lambda _: None) -> None:
        self.globals_used: dict[tuple[str, str], object] = {}  # by module and name
        self._stand_in = stand_in
        self._seen: dict[int, tuple[object, bytes]] = {}
        self._sizes: dict[int, int] = {}
        self._bytes = 0
        self._in_code = 0

    def digest(self, value: object) -> str:
        try:
            return xxhash.xxh3_128_hexdigest(self._of(value))
        except RecursionError:
            raise Unstable("it is nested too deeply") from None

    def size(self, value: object) -> int:
        """About how many bytes a value has."""
        self.digest(value)
        return self._sizes.get(id(value), 0)

    def _of(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            flat = marshal.dumps(value, 2)  # later versions depend on which objects are shared
            self._bytes += len(flat)
            return flat if len(flat) < 64 else _hash([flat])
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, b"cycle")
            try:
                before, parts = self._bytes, list(self._parts(value))
                self._bytes += sum(map(len, parts))
                self._seen[id(value)], self._sizes[id(value)] = (value, _hash(parts)), self._bytes - before
            except BaseException:
                del self._seen[id(value)]
                raise
        else:
            self._bytes += self._sizes.get(id(value), 0)
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[bytes | memoryview]:
        kind = type(value)
        if kind in (list, tuple):
            if _ATOMS.issuperset(map(type, value)):
                return [marshal.dumps(value, 2)]
            return [kind.__name__.encode(), *map(self._of, value)]
        if kind is dict:
            return [b"dict", self._of(list(value)), self._of(list(value.values()))]
        if isinstance(value, set | frozenset):
            return [self._of(kind), *sorted(map(self._of, value))]
        if kind in (pickle.PickleBuffer, bytearray):
            return [b"buffer", pickle.PickleBuffer(value).raw()]
        if isinstance(value, FunctionType | type | ModuleType | CodeType | _METHODS[1] | _METHODS[2]):
            return self._definition(value)
        if (text := self._stand_in(value)) is not None:
            return [b"stand-in", text.encode()]
        if "__wrapped__" in getattr(value, "__dict__", ()):  # a task, a flow, a cached function
            return [self._of(value.__wrapped__)]
        return [self._of(self._reduced(value))]

    def _reduced(self, value: Any) -> object:
        if isinstance(value, property | cached_property):
            return value.fget if isinstance(value, property) else value.func
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception as error:
            if self._in_code:  # a lock or a connection among the globals says nothing about the code
                return type(value)
            raise Unstable(str(error)) from None
        if isinstance(reduced, str):
            return reduced
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]

    def _definition(self, value: Any) -> list[bytes]:
        self._in_code += 1
        try:
            return [self._of(self._substance(value))]
        finally:
            self._in_code -= 1

    def _substance(self, value: Any) -> list[object]:
        """What makes a definition what it is; never its file or its line numbers."""
        if isinstance(value, CodeType):
            return [
                value.co_code,
                value.co_consts,
                value.co_names,
                value.co_varnames,
                value.co_exceptiontable,
            ]
        if isinstance(value, classmethod | staticmethod):
            return [value.__func__]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, type):
            if not is_project(value.__module__):
                return [value.__module__, value.__qualname__]
            members = {
                name: member
                for name, member in vars(value).items()
                if isinstance(member, _METHODS) or not name.startswith("_") or type(member) in _ATOMS
                if name not in ("__module__", "__firstlineno__", "__doc__")
            }
            if not issubclass(value, Enum):
                own = {
                    (value.__module__, f"{value.__qualname__}.{name}"): each for name, each in members.items()
                }
                self.globals_used.update(own)
            return [value.__qualname__, value.__bases__, members]
        substance = [
            value.__qualname__,
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            _cells(value),
        ]
        module = value.__globals__.get("__name__") or ""
        return [*substance, self._uses(value, module) if is_project(module) else module]

    def _uses(self, function: FunctionType, module: str) -> list[object]:
        loads, attributes, imports = _names(function.__code__)
        used: list[object] = [_sources(root) for name in imports if (root := import_root(name or module))]
        pending = [
            (module, name, function.__globals__[name]) for name in loads if name in function.__globals__
        ]
        pending += [("", "", value) for value in _cells(function) if isinstance(value, ModuleType)]
        opened = set()
        for owner, name, value in pending:
            self.globals_used[owner, name] = value
            used.append((name, value))
            if isinstance(value, ModuleType) and value not in opened and _is_project_module(value):
                opened.add(value)
                pending += [
                    (value.__name__, each, vars(value)[each]) for each in attributes if each in vars(value)
                ]
        return used


def _hash(parts: Iterable[bytes | memoryview]) -> bytes:
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
    return b"#" + hasher.digest()


def _is_project_module(module: ModuleType) -> bool:
    is_namespace = hasattr(module, "__path__") and getattr(module, "__file__", None) is None
    return is_project(module.__name__) or is_namespace or module is not sys.modules.get(module.__name__)


def _cells(function: FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            values.append(None)
    return values


@cache
def _names(code: CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals, attributes and imports that code names, with the code nested in it."""
    found: tuple[set[str], set[str], set[str]] = (set(), set(), set())
    kinds = {"LOAD_GLOBAL": 0, "LOAD_NAME": 0, "LOAD_ATTR": 1, "LOAD_METHOD": 1, "IMPORT_NAME": 2}
    for instruction in dis.get_instructions(code):
        if instruction.opname in kinds:
            found[kinds[instruction.opname]].add(instruction.argval)
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            for names, more in zip(found, _names(nested), strict=True):
                names.update(more)
    return sorted(found[0]), sorted(found[1]), sorted(found[2])


@cache
def _sources(root: Path) -> bytes:
    """An import inside a function has not run yet, so any module of its folder may be a helper."""
    return _hash(file.read_bytes() for file in project_files(root, whole=True) if file.suffix == ".py")
