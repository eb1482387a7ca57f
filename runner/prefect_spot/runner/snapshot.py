"""A task's arguments as they were at `submit`, since the flow may change them while the task is in the queue."""

import copy
import copyreg
from collections.abc import Iterable
from typing import Any

from prefect.futures import PrefectFuture
from prefect.utilities.annotations import BaseAnnotation
from prefect.utilities.engine import collect_task_run_inputs_sync

from prefect_spot.shipping.digest import Digester

_MAX_BYTES = 1_000_000  # a larger argument is not copied
_IMMUTABLE = (type(None), bool, int, float, str, bytes)

# As tuples of one, these would be wrapped once more by each copy.
for _annotation in BaseAnnotation.__subclasses__():
    copyreg.pickle(_annotation, lambda each: (type(each), (each.unwrap(),)))


class Snapshots:
    """For the calls of one `submit` or `map`. An argument that they share is copied once."""

    def __init__(self, digester: Digester) -> None:
        self._digester = digester
        self._copies: dict[int, Any] = {}

    def take(
        self,
        parameters: dict[str, Any],
        upstream: Iterable[PrefectFuture[Any]],
        dependencies: dict[str, set[Any]],
    ) -> tuple[dict[str, Any], list[str]]:
        """Returns the parameters, and the names of those that could not be copied. Adds to `dependencies`."""
        self._copies.update({id(future): future for future in upstream})
        taken, live = dict(parameters), []
        for name, value in parameters.items():
            if type(value) in _IMMUTABLE or isinstance(value, PrefectFuture):
                continue
            try:
                if self._digester.size(value) > _MAX_BYTES:
                    raise OverflowError
                taken[name] = copy.deepcopy(value, self._copies)
            except Exception:
                live.append(name)
            else:  # Prefect knows by an object's id which task made it
                dependencies[name] = dependencies.get(name, set()) | collect_task_run_inputs_sync(value)
        return taken, live
