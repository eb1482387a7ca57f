"""A submitted job's result or exception, in its store."""

from typing import Any

from prefect_spot.errors import SpotError
from prefect_spot.shipping.pickling import pack, unpack
from prefect_spot.shipping.tracebacks import portable
from prefect_spot.store.objects import Store

_KEY = "outcome/value"


def store_outcome(store: Store, *, result: object = None, error: BaseException | None = None) -> None:
    try:
        parts = pack((result, error and portable(error, {}))).parts
    except Exception as cause:
        words = f"the job's result, a {type(result).__name__}, cannot be pickled ({cause}); return plain data"
        parts = pack((None, SpotError(words))).parts
    store.write(_KEY, parts)


def forget_outcome(store: Store) -> None:
    store.delete(_KEY)


def has_outcome(store: Store) -> bool:
    return _KEY in store.keys("outcome")


def read_outcome(store: Store) -> Any:
    """Returns the result, or raises the exception."""
    (result, error), _ = unpack(store.read(_KEY))
    if error is not None:
        raise error
    return result
