"""The fleet's calls to its provider. Each runs off the fleet's thread, and ends in an event for the planner."""

from collections.abc import Callable
from contextlib import suppress

from prefect_spot.backend import (
    BackendError,
    Order,
    OutOfStock,
    PriceTooLow,
    QuotaExceeded,
    Throttled,
    Transient,
)
from prefect_spot.errors import SpotError
from prefect_spot.fleet.books import Books
from prefect_spot.fleet.provider import Provider
from prefect_spot.planning import events
from prefect_spot.planning.actions import Launch

_REFUSALS: dict[type[Exception], events.Refusal] = {
    OutOfStock: "stock",
    PriceTooLow: "price",
    QuotaExceeded: "quota",
}


class NodeCalls:
    def __init__(
        self,
        provider: Provider,
        books: Books,
        order: Callable[[Launch], Order],
        post: Callable[[events.Event], None],
    ) -> None:
        self._provider = provider
        self._books = books
        self._order = order
        self._post = post
        self._ordered: set[str] = set()

    def launch(self, launch: Launch) -> None:
        self._ordered.add(launch.node)
        try:
            self._books.intend(launch)
            machine = self._provider.launch(self._order(launch))
        except (OutOfStock, PriceTooLow, QuotaExceeded) as refusal:
            with suppress(SpotError):
                self._books.withdraw(launch.node)
            self._post(events.LaunchRefused(launch.node, _REFUSALS[type(refusal)]))
        except Exception as error:
            try:
                with suppress(BackendError):  # the launch may have gone through all the same
                    self._books.settle(self._provider.remove(launch.node))
            finally:
                self._post(events.LaunchRefused(launch.node, "trouble"))
            if not isinstance(error, Throttled | Transient):
                raise
            self._books.announce("trouble", f"could not launch {launch.node} ({launch.offer}): {error}")
        else:
            self._books.announce(launch.kind, launch.reason, launch.node)
            self._books.settle(machine)
            self._post(events.NodeLaunched(launch.node))

    def remove(self, name: str, *, was_ready: bool) -> None:
        log, machine, cost = "", None, None
        try:
            with suppress(BackendError):
                log = "" if was_ready else self._provider.boot_log(name)
            machine = self._provider.remove(name)
            cost = self._books.settle(machine).get(name)
            with suppress(BackendError):  # a provider that keeps the log has its last lines only now
                log = log if was_ready else self._provider.boot_log(name) or log
            self._books.stamp(name, "ended_at")
        except BackendError as error:
            self._books.announce("trouble", f"could not remove {name}: {error}; it ends with its lease", name)
        finally:
            self._post(
                events.NodeRemoved(name, preempted=bool(machine and machine.preempted), cost=cost, log=log)
            )

    def poll(self, known: Callable[[str], bool]) -> None:
        """A node that the list leaves out is not taken for lost: lists lag."""
        with suppress(Throttled, Transient):
            self._post(events.OffersSeen(self._provider.offers()))
            now, machines = self._provider.clock.now(), self._provider.machines()
            self._post(events.NodesBilled(self._books.settle(*machines), now))
            for machine in machines:
                if known(machine.name):
                    if machine.state != "running":
                        cause = "was taken back" if machine.preempted else "has stopped"
                        self._post(events.NodeLost(machine.name, cause))
                # A node that we never ordered is a later owner's.
                elif machine.state != "gone" and machine.name in self._ordered:
                    self._books.settle(self._provider.remove(machine.name))
