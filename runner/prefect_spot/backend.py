"""What a back end provides. Back ends are found by the entry point group `prefect_spot.backends`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol
from uuid import UUID, uuid4

from prefect_spot.errors import SpotError, UsageError, unknown
from prefect_spot.market import Offer, OfferKey, Terms


class BackendError(SpotError):
    """A provider refused a call."""


class OutOfStock(BackendError): ...


class QuotaExceeded(BackendError): ...


class PriceTooLow(BackendError): ...


class Throttled(BackendError): ...


class Transient(BackendError): ...


class AuthFailed(BackendError): ...


class BadRequest(BackendError): ...


@dataclass(frozen=True)
class Order:
    """A node to launch. A repeated order, which has the same token, buys nothing more."""

    name: str
    offer: Offer
    bid: float | None
    lease: float  # the node is shut down after this many seconds, unless it postpones that
    max_age: float
    boot: str  # the node program's argument; holds no secret
    token: UUID = field(default_factory=uuid4)


@dataclass(frozen=True)
class Machine:
    """A node as its provider reports it. Times are seconds since the epoch."""

    name: str
    job: str
    zone: str
    machine_type: str
    spot: bool
    state: Literal["running", "stopped", "gone"]
    started_at: float
    ended_at: float | None = None
    preempted: bool = False


@dataclass(frozen=True)
class TrackRecord:
    """How a spot offer has behaved lately."""

    offer: Offer
    prices: list[tuple[float, float]]  # (seconds, price) for each stretch at one price, oldest first
    in_stock: float  # the share of the time
    preemptions_per_hour: float | None  # for one node, if the provider says


class Host(Protocol):
    """The node's side of a back end."""

    def notice(self) -> float | None:
        """Seconds until the provider takes this node, once it has said so."""

    def postpone_shutdown(self, seconds: float) -> None:
        """Sets the dead-man shutdown that far ahead."""


class Backend(ABC):
    """One job's view of a provider. Calls may come from several threads at once."""

    host: ClassVar[str]  # "module:class" of its Host
    default_lease: ClassVar[float] = 300
    poll_every: ClassVar[float] = 15  # seconds between looks at its nodes and prices
    terms: Terms

    @classmethod
    @abstractmethod
    def check_options(cls, options: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """The options as JSON values, with paths resolved from `folder`. Raises `UsageError` for bad ones."""

    @abstractmethod
    def __init__(self, options: Mapping[str, Any], job: str, started_at: float) -> None:
        """Takes checked options, and buys nothing."""

    @abstractmethod
    def offers(self) -> list[Offer]:
        """All that is on sale, at current prices, whether in stock or not."""

    @abstractmethod
    def price_history(self, offer: OfferKey, since: float) -> list[tuple[float, float]]:
        """(time, price) for the price in force at `since`, and for each change after it."""

    def track_records(self, seconds: float) -> list[TrackRecord]:
        """Of all spot offers, that far back."""
        raise UsageError("this back end has no price history, so there is nothing to advise from")

    @abstractmethod
    def launch(self, order: Order) -> Machine: ...

    @abstractmethod
    def machines(self) -> list[Machine]:
        """The nodes that carry this job's tags, with those that are gone as long as they are on record."""

    @abstractmethod
    def terminate(self, name: str) -> None:
        """Deletes a node with its disk. One that is not there is no error."""

    @abstractmethod
    def boot_log(self, name: str) -> str: ...

    @classmethod
    @abstractmethod
    def preempt(cls, machine: Machine, *, silent: bool) -> None:
        """A drill."""

    @classmethod  # noqa: B027
    def forget(cls, job: str) -> None:
        """Drops whatever the back end itself keeps of a job that has no nodes."""

    @classmethod
    @abstractmethod
    def all_machines(cls) -> list[Machine]:
        """The nodes of every job that are not gone."""


def backend_names() -> set[str]:
    return entry_points(group="prefect_spot.backends").names


def backend_class(name: str) -> type[Backend]:
    found = entry_points(group="prefect_spot.backends")
    if name not in found.names:
        raise UsageError(unknown("back end", name, found.names))
    loaded: type[Backend] = found[name].load()
    return loaded
