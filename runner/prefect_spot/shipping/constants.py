"""Module-level values that a task uses, made the same on a node as at home.

Importing a module again may give other values: they can come from the environment or the clock.
"""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import FunctionType, ModuleType

from prefect_spot.shipping.digest import Digester, Unstable
from prefect_spot.shipping.origins import is_importable
from prefect_spot.shipping.pickling import pack_flat, unpack_flat


@dataclass(frozen=True)
class Constant:
    module: str
    name: str  # dotted for a class's attribute
    digest: str
    pickled: bytes


def constants_of(used: Mapping[tuple[str, str], object], digester: Digester) -> list[Constant]:
    constants = []
    for (module, name), value in list(used.items()):
        is_definition = isinstance(value, type | FunctionType | ModuleType) or hasattr(type(value), "__get__")
        if module and is_importable(module) and not is_definition and "__" not in name and "<" not in name:
            try:
                constants.append(Constant(module, name, digester.digest(value), pack_flat(value)))
            except Exception:  # a lock or a connection: the node's own will do
                continue
    return constants


class Constants:
    """One process's. A value is set again only when it has changed at home, so a cache that tasks fill stays."""

    def __init__(self, code_folder: Path) -> None:
        self._code_folder = str(code_folder)
        self._applied: dict[tuple[str, str], str] = {}

    def apply(self, constants: list[Constant]) -> None:
        for constant in constants:
            if self._applied.get((constant.module, constant.name)) != constant.digest:
                *path, name = constant.name.split(".")
                owner = reduce(getattr, path, importlib.import_module(constant.module))
                if not hasattr(owner, name) or self._differs(getattr(owner, name), constant):
                    setattr(owner, name, unpack_flat(constant.pickled))
                self._applied[constant.module, constant.name] = constant.digest

    def _differs(self, here: object, constant: Constant) -> bool:
        try:
            if Digester().digest(here) == constant.digest:
                return False
        except Unstable:
            return True
        # A path made from `__file__` is right as it is: it points into the shipped code.
        return self._code_folder not in f"{here!r} {getattr(here, '__dict__', '')}"
