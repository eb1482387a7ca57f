"""A task's function, packed so that on a node it sees the same module-level values as at home."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import reduce
from pathlib import Path, PurePath
from types import FunctionType
from typing import Any
from uuid import UUID

from prefect_spot.errors import UsageError
from prefect_spot.shipping.digest import Digester
from prefect_spot.shipping.origins import is_importable, is_project
from prefect_spot.shipping.pickling import Buffer, Definitions, Outbound, can_pack, pack, unpack

_PLAIN = (type(None), int, float, str, bytes, PurePath, date, time, timedelta, Decimal, UUID)


@dataclass(frozen=True)
class Function:
    digest: str
    packed: Outbound


def pack_function(fn: Callable[..., Any], name: str) -> Function:
    digester = Digester()
    digest = digester.digest(fn)
    # Importing a module again may give other constants: they can come from the environment or the clock.
    constants = {
        (module, variable): value
        for (module, variable), value in digester.globals_used.items()
        if module and is_importable(module) and not variable.startswith("__") and _is_plain(value)
    }
    try:
        packed = pack((_address(fn) or fn, constants))
    except Exception as error:
        culprits = [name for (_, name), value in digester.globals_used.items() if not can_pack(value)]
        culprit = f'the global "{culprits[-1]}"' if culprits else "a value"
        raise UsageError(
            f"{name} uses {culprit}, which cannot be pickled ({error}); make that value inside the task"
        ) from None
    packed.modules.update(filter(is_project, [str(fn.__module__), *(module for module, _ in constants)]))
    return Function(digest, packed)


def unpack_function(parts: list[Buffer], code_folder: Path) -> tuple[Callable[..., Any], Definitions]:
    (fn, constants), definitions = unpack(parts)
    for (module_name, variable), value in constants.items():
        namespace = vars(importlib.import_module(module_name))
        here = namespace.get(variable)
        # A path made from `__file__` is right as it is: it points into the shipped code.
        if variable not in namespace or (repr(here) != repr(value) and str(code_folder) not in repr(here)):
            namespace[variable] = value
    return (_look_up(*fn) if isinstance(fn, tuple) else fn), definitions


def _address(fn: Callable[..., Any]) -> tuple[str, str] | None:
    """Where a node can import the function. Pickle cannot tell: the task has taken the function's name."""
    if (
        not isinstance(fn, FunctionType)
        or fn.__module__ not in sys.modules
        or not is_importable(fn.__module__)
    ):
        return None
    try:
        found = _look_up(fn.__module__, fn.__qualname__)
        same = found.__code__ is fn.__code__ and found.__closure__ is fn.__closure__
    except AttributeError:
        return None
    return (fn.__module__, fn.__qualname__) if same and isinstance(found, FunctionType) else None


def _look_up(module: str, qualname: str) -> Any:
    found = reduce(getattr, qualname.split("."), importlib.import_module(module))
    return getattr(found, "fn", found)


def _is_plain(value: object, depth: int = 8) -> bool:
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, tuple, set, frozenset):
        return depth > 0 and all(_is_plain(each, depth - 1) for each in value)  # type: ignore[attr-defined]
    return isinstance(value, _PLAIN)
