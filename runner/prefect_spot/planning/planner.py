"""One planning step."""

from collections.abc import Iterable

from prefect_spot.market import Needs
from prefect_spot.planning.actions import Abort, Action, Announce, Drain
from prefect_spot.planning.buying import Buyer
from prefect_spot.planning.events import Event
from prefect_spot.planning.lifecycle import apply, lose
from prefect_spot.planning.placement import Placement
from prefect_spot.planning.state import Phase, Rules, State
from prefect_spot.planning.upkeep import Renewal, keep_minimum, release_spare_nodes

_BOOT_LIMIT = 1200  # real seconds
_LAST_CALL = 0.05  # of a node's greatest age


class Planner:
    def __init__(self, rules: Rules, nodes_named: int = 0) -> None:
        self.state = State(rules, nodes_named)

    def step(self, now: float, events: Iterable[Event] = ()) -> list[Action]:
        """Call it after events, and a few times a second without any."""
        state = self.state
        state.now, state.actions = now, []
        for event in events:
            apply(state, event)
        self._check_ages()
        buyer, wanted = Buyer(state), set()
        if not state.stopping:
            placement = Placement(state, buyer)
            wanted = placement.run()
            keep_minimum(state, buyer)
            Renewal(state, buyer).run()
            self._watch_wait(buyer, placement.starved)
        release_spare_nodes(state, buyer, wanted)
        return state.actions

    def _check_ages(self) -> None:
        state, limit = self.state, self.state.rules.max_node_age
        for node in state.nodes.values():
            age = state.now - node.ordered_at
            if node.phase is Phase.BOOTING and age > _BOOT_LIMIT:
                lose(state, node, f"was not ready after {age:.0f} s")
            elif node.phase is Phase.READY and age > limit * (1 - _LAST_CALL):
                # The provider will end it soon, so its tasks save now even if they have nowhere to go.
                state.untie(node)
                node.leaving = node.leaving or "has reached its greatest age"
                node.ends_at = node.ends_at or node.ordered_at + limit
                for task in node.tasks.values():
                    if task.can_move and not task.draining:
                        task.draining = True
                        reason = f"{task.name} saves and leaves {node.name}, which {node.leaving}"
                        state.actions.append(Drain(task.id, restart=False, reason=reason))

    def _watch_wait(self, buyer: Buyer, starved: Needs | None) -> None:
        state = self.state
        if starved is None:
            # A launch that is refused again does not end a wait.
            if not any(node.phase is Phase.LAUNCHING for node in state.nodes.values()):
                state.starved_since = None
            return
        ways = [True] if starved.spot else []
        ways += [False] if state.rules.fallback or state.rules.on_demand_percent or not starved.spot else []
        cause = " and ".join(buyer.obstacles(starved, spot=spot) for spot in ways)
        if state.starved_since is None:
            state.starved_since = state.now
            because = "" if False in ways else ", since fallback is off"
            state.actions.append(Announce("waiting", f"{cause}; waiting for a node{because}"))
        elif state.now - state.starved_since >= state.rules.max_wait:
            state.stopping = True
            cure = "add zones or machine types" + ("" if False in ways else ", or turn fallback on")
            state.actions.append(Abort(f"no node could be had within max_wait: {cause}; {cure}"))
