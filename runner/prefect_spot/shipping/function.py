"""A task's function, packed so that on a node it sees the same module-level values as at home."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from types import FunctionType
from typing import Any

from prefect_spot.errors import UsageError
from prefect_spot.shipping.constants import Constant, constants_of
from prefect_spot.shipping.digest import Digester
from prefect_spot.shipping.origins import is_importable, is_project
from prefect_spot.shipping.pickling import Buffer, Definitions, Outbound, can_pack, pack, unpack


@dataclass(frozen=True)
class Function:
    digest: str
    packed: Outbound


def pack_function(fn: Callable[..., Any], name: str) -> Function:
    digester = Digester()
    digest = digester.digest(fn)
    constants = constants_of(digester.globals_used, digester)
    try:
        packed = pack((_address(fn) or fn, constants))
    except Exception as error:
        culprits = [name for (_, name), value in digester.globals_used.items() if not can_pack(value)]
        culprit = f'the global "{culprits[-1]}"' if culprits else "a value"
        raise UsageError(
            f"{name} uses {culprit}, which cannot be pickled ({error}); make that value inside the task"
        ) from None
    packed.modules.update(filter(is_project, [str(fn.__module__), *(each.module for each in constants)]))
    return Function(digest, packed)


def unpack_function(parts: list[Buffer]) -> tuple[Callable[..., Any], Definitions, list[Constant]]:
    (fn, constants), definitions = unpack(parts)
    return (_look_up(*fn) if isinstance(fn, tuple) else fn), definitions, constants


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
