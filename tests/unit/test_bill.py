import pytest

from prefect_spot.backend import Machine
from prefect_spot.ledger.bill import node_cost, on_demand_cost
from prefect_spot.ledger.tables import AttemptRow, NodeRow
from prefect_spot.market import Terms

HOUR = 3600
PRICES = [(-5, 1.0), (HOUR / 2, 2.0), (2 * HOUR, 4.0)]


@pytest.mark.parametrize(
    ("life", "preempted", "terms", "dollars"),
    [
        (3 * HOUR, False, {}, 0.5 + 3 + 4),
        (HOUR, False, {"speed": 10}, 15),
        (6, False, {"minimum_bill": 36}, 0.01),
        (59, True, {"free_if_preempted_within": 60}, 0),
        (HOUR / 2, True, {"free_if_preempted_within": 60}, 0.5),
        (2 * HOUR, False, {"first_price_holds_for": HOUR}, 1 + 2),
    ],
)
def test_a_node_costs_what_its_providers_terms_say(life, preempted, terms, dollars):
    machine = Machine("n", "job", "z", "t", True, "gone", 0, life, preempted)
    assert node_cost(machine, PRICES, Terms(30, **terms), now=1e9) == pytest.approx(dollars)


def test_on_demand_is_charged_one_boot_and_no_overlap_silence_or_repeated_work():
    def node(name, started, ready, ended, **more):
        times = {"ordered_at": started, "started_at": started, "ready_at": ready, "ended_at": ended}
        return NodeRow(name=name, on_demand_price=HOUR, **times, **more)

    nodes = [
        node("first", 1, 11, 101),
        node("after a notice", 80, 90, 210, replaces="first", last_heard_at=201),
        node("after silence", 210, 220, 320, replaces="after a notice"),
        node("beside them", 1, 11, 21),
    ]
    lost = [AttemptRow(node="after a notice", lost_work_s=30)]
    assert on_demand_cost(nodes, lost, Terms(30, minimum_bill=60), now=1e9) == (100 + 100 - 30 + 100) + 60
