"""Each provider's documented rules, in market seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    notice: float
    takes_bids: bool = False
    missing_notices: float = 0  # share of preemptions
    longest_life: float | None = None
    protected_for: float = 0  # neither preempted nor repriced
    checks_every: float = 0  # 0: price and stock count at every moment
    leaves_stopped: bool = False
    minimum_bill: float = 0
    free_if_preempted_within: float = 0


PROFILES = {
    "gce": Profile(notice=30, leaves_stopped=True, minimum_bill=60, free_if_preempted_within=60),
    "gke": Profile(
        notice=15, missing_notices=0.1, longest_life=86_400, minimum_bill=60, free_if_preempted_within=60
    ),
    "alibaba": Profile(notice=300, takes_bids=True, protected_for=3600, checks_every=300),
    "aws": Profile(notice=120, takes_bids=True, minimum_bill=60, free_if_preempted_within=3600),
}
