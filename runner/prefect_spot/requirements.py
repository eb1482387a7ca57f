"""`needs`: what a task asks of its node."""

import copy
import functools
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeVar, cast

from prefect_spot.errors import UsageError
from prefect_spot.market import Needs
from prefect_spot.units import Duration, byte_count, seconds

F = TypeVar("F", bound=Callable[..., Any])


def needs(
    cpus: float = 1,
    memory: int | str | None = None,
    gpus: int = 0,
    spot: bool = True,
    at_most_once: bool = False,
    duration: Duration | None = None,
) -> Callable[[F], F]:
    """States what a task needs, and sends even its direct calls to a node. It goes under `@task`.

    `spot=False` keeps the task on on-demand nodes. `at_most_once=True` fails it when its node is lost,
    instead of running it again. `duration` is a hint of how long it runs.
    """
    if callable(cpus):
        raise UsageError("@needs takes arguments; write @needs() or, for example, @needs(cpus=2)")
    if not isinstance(cpus, int | float) or not 0 < cpus < float("inf"):
        raise UsageError(f"needs: cpus is {cpus!r}; give a number above 0")
    if not isinstance(gpus, int) or gpus < 0:
        raise UsageError(f"needs: gpus is {gpus!r}; give a whole number, 0 or more")
    asked = Needs(
        cpus=cpus,
        memory=0 if memory is None else byte_count(memory),
        gpus=gpus,
        spot=spot,
        at_most_once=at_most_once,
        duration=None if duration is None else seconds(duration),
    )

    def mark(fn: F) -> F:
        if hasattr(fn, "with_options"):
            raise UsageError(f"{fn.__name__}: @needs is above @task or @flow; put it right under @task")
        marked = _twin(fn)
        marked.__spot_needs__ = asked
        return cast(F, marked)

    return mark


def needs_of(fn: Callable[..., Any], parameters: Mapping[str, Any] | None = None) -> Needs | None:
    """A ready task such as `command` works its needs out from each call's parameters."""
    asked = getattr(fn, "__spot_needs__", None)
    return asked(parameters or {}) if callable(asked) else asked


def _twin(fn: Callable[..., Any]) -> Any:
    """A copy, so that one function can serve two tasks with different needs."""
    if not isinstance(fn, FunctionType):
        return copy.copy(fn)
    twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    twin.__kwdefaults__ = fn.__kwdefaults__
    functools.update_wrapper(twin, fn)
    twin.__dict__ = dict(fn.__dict__)
    return twin
