"""This process's time as a job's owner: taking over from the last, keeping the claim, and handing on."""

import threading
from contextlib import suppress
from dataclasses import replace

from prefect.client.schemas.objects import FlowRun

from prefect_spot.errors import StoreError
from prefect_spot.fleet.books import Books
from prefect_spot.fleet.provider import Provider
from prefect_spot.ledger.tables import AttemptRow
from prefect_spot.planning.planner import Planner
from prefect_spot.planning.state import Rules
from prefect_spot.runner.stranded import mark_crashed
from prefect_spot.store.objects import Store
from prefect_spot.store.ownership import AlreadyOwned, Ownership


class Tenure:
    def __init__(self, store: Store, provider: Provider, rules: Rules, budget: float | None) -> None:
        """Raises `AlreadyOwned` if another process runs the job. Without a budget, the last owner's holds."""
        self._provider = provider
        self._ownership = Ownership(store, rules.lease, provider.clock.now)
        self._renewing = threading.Lock()
        self.claim = self._ownership.claim  # as it was made
        self.rules = replace(rules, budget=self.claim.budget_usd if budget is None else budget)

    def take_over(self, books: Books, flow_run: FlowRun) -> Planner:
        """Ends the last owner's nodes before anything is dispatched, and goes on from its count and spend."""
        claim, costs = self.claim, {}
        if claim.number > 1:
            costs = self.remove_nodes(books)
            unfinished = books.recorder.ledger.rows(AttemptRow, books.job.id, AttemptRow.outcome == "running")
            for attempt in unfinished:
                books.recorder.note(attempt, outcome="interrupted")
            mark_crashed(flow_run, (attempt.task_run_id for attempt in unfinished))
        named = max([claim.nodes_launched, *(int(name.split("-")[1]) for name in costs)])
        # A provider forgets nodes after a while; then the last owner's worst case has to do.
        listed = sum(costs.values())
        self._planner = Planner(
            self.rules, named, listed if listed >= claim.spend_usd - 1e-9 else claim.exposure_usd
        )
        return self._planner

    def remove_nodes(self, books: Books) -> dict[str, float]:
        """Returns what each node that the provider remembers has cost."""
        machines = self._provider.machines()
        return books.settle(
            *(each if each.state == "gone" else self._provider.remove(each.name) for each in machines)
        )

    def renew(self, state: str = "running") -> None:
        """Raises `AlreadyOwned` if the job has been lost. Any other state than "running" hands it on."""
        plan = self._planner.state
        with self._renewing, suppress(StoreError):  # the next renewal tries again
            if self._ownership.claim.state == "running":
                self._ownership.renew(
                    state=state,
                    nodes_launched=plan.nodes_named,
                    spend_usd=plan.spent + sum(node.billed for node in list(plan.nodes.values())),
                    exposure_usd=plan.exposure,
                    budget_usd=self.rules.budget,
                )

    def is_held(self) -> bool:
        try:
            self.renew()
        except AlreadyOwned:
            return False
        return True
