"""The fleet's free room during one step, as placement promises it to tasks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prefect_spot.planning.buying import Buyer, Kind, kind_of
from prefect_spot.planning.state import Node, Phase, Room, Shape, Task


@dataclass(slots=True)
class Berth:
    node: Node
    room: Room
    kind: Kind
    is_promised: bool = False
    is_held: bool = False  # for a task that needs more room than is free yet

    @property
    def is_ready(self) -> bool:
        return self.node.phase is Phase.READY

    def promise(self, task: Task) -> None:
        self.room.take(task.needs)
        self.is_promised = True


class Berths:
    def __init__(self, nodes: Iterable[Node], buyer: Buyer) -> None:
        self._buyer = buyer
        self._by_kind: dict[Kind, list[Berth]] = defaultdict(list)
        self._with_room: list[Berth] = []
        self._searched: dict[Shape, int] = {}
        # Fullest first, so that spare nodes fall idle and can go.
        for node in sorted(nodes, key=lambda node: (node.phase is not Phase.READY, node.room.cpus)):
            self.add(node)

    def __iter__(self) -> Iterator[Berth]:
        return (berth for berths in self._by_kind.values() for berth in berths)

    def add(self, node: Node) -> Berth:
        berth = Berth(node, Room.of(node.room), kind_of(node.offer))
        self._by_kind[berth.kind].append(berth)
        if berth.room.cpus > 1e-9:
            self._with_room.append(berth)
        return berth

    def find(self, task: Task) -> Berth | None:
        """Room only shrinks within a step, so each shape looks at each berth once."""
        shape, needs, berths = task.shape, task.needs, self._with_room
        kinds, cpus = self._buyer.kinds(needs), needs.cpus - 1e-9
        for index in range(self._searched.get(shape, 0), len(berths)):
            berth = berths[index]
            is_open = berth.room.cpus >= cpus and not berth.is_held and berth.kind in kinds
            if is_open and berth.room.holds(needs) and berth.node.bought_for in (None, shape):
                self._searched[shape] = index
                return berth
        self._searched[shape] = len(berths)
        return None

    def can_serve(self, task: Task, without: Berth | None = None) -> bool:
        """Whether some node could run the task, once it has room."""
        groups = (self._by_kind.get(kind, ()) for kind in self._buyer.kinds(task.needs))
        return any(berth is not without for group in groups for berth in group)

    def hold_for(self, task: Task) -> None:
        """Keeps younger tasks off the node that is nearest to having room for this one."""

        def is_free(berth: Berth) -> bool:
            return not berth.is_held and berth.node.bought_for in (None, task.shape)

        groups = (self._by_kind.get(kind, []) for kind in sorted(self._buyer.kinds(task.needs)))
        emptiest = (next(filter(is_free, reversed(group)), None) for group in groups)
        if candidates := list(filter(None, emptiest)):
            max(candidates, key=lambda berth: (berth.room.gpus, berth.room.cpus)).is_held = True
