"""Checks a job's parameters before it starts, and keeps large ones away from Prefect's API."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from prefect import Flow
from prefect.exceptions import ParameterTypeError
from prefect.logging.loggers import disable_logger
from prefect.utilities.callables import get_call_parameters

from prefect_spot.errors import UsageError, unknown
from prefect_spot.shipping.digest import Digester, Unstable

_MAX_BYTES = 100_000  # for all of a run's parameters; Prefect takes 512 KiB


def check_parameters(name: str, target: Callable[..., Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns them as the target declares them, so that a secret is known to be one."""
    checked = {}
    fn = getattr(target, "fn", target)
    known = inspect.signature(fn).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
        for given in parameters.keys() - known.keys():
            cause = (
                unknown("parameter", given, known)
                if known
                else f'"{given}" is given, but it takes no parameters'
            )
            raise UsageError(f"{name}: {cause}")
    for each in known.values():
        is_needed = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if is_needed and each.name not in parameters:
            raise UsageError(f'{name}: the parameter "{each.name}" is missing; give it a value')
    if isinstance(target, Flow) and target.should_validate_parameters:
        try:
            with disable_logger("prefect.flows"):
                checked = target.validate_parameters(get_call_parameters(fn, (), dict(parameters)))
        except ParameterTypeError as error:
            raise UsageError(f"{name}: {' '.join(str(error).split()[5:]).lstrip('- ')}") from None
    return {name: checked.get(name, value) for name, value in parameters.items()}


def is_large(value: object, among: int) -> bool:
    try:
        return Digester().size([value]) > _MAX_BYTES / among
    except Unstable:
        return False


def shown_to_prefect(flow: Flow[..., Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """For the UI only: the flow gets the real ones."""
    small = {name: value for name, value in parameters.items() if not is_large(value, len(parameters))}
    shown = {name: value for name, value in flow.serialize_parameters(small).items() if is_json(value)}
    return {
        name: shown.get(name, f"<{type(value).__name__}, in the store>") for name, value in parameters.items()
    }


def is_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
