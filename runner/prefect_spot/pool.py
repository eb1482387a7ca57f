"""`Pool`: the rules for buying nodes."""

from pathlib import Path
from typing import Annotated, Any, Self

from prefect.blocks.core import Block
from pydantic import Field, ValidationError

from prefect_spot.backend import backend_class
from prefect_spot.errors import UsageError
from prefect_spot.planning.state import Strategy
from prefect_spot.settings import Lower, Names, Span, Text, explain, known_fields, place, read_yaml
from prefect_spot.units import seconds

_BLOCK_KEYS = ("_", "block_type_slug")


class Pool(Block):
    """The rules by which prefect-spot buys nodes for a flow's tasks."""

    _block_type_name = "Spot Pool"
    _block_type_slug = "spot-pool"

    name: Text = "default"
    backend: Annotated[str, Lower] = Field(description="Where nodes are bought, such as `emulator`.")
    zones: Names = Field(default=[], description="In order of priority. Empty: all that the back end has.")
    machine_types: Names = Field(default=[], description="In order of priority. Empty: all.")
    min_nodes: int = Field(default=0, ge=0)
    max_nodes: int = Field(default=2, ge=1, description="A node that is being replaced does not count.")
    strategy: Annotated[Strategy, Lower] = "cost"
    on_demand_percent: float = Field(default=0, ge=0, le=100, description="Rounded up to whole nodes.")
    fallback: bool = Field(default=True, description="Buy on-demand when spot cannot be had; false: wait.")
    max_wait: Span = Field(default="24h", description="How long work may wait with no node to be had.")
    max_price: float | None = Field(default=None, gt=0, description="The bid, in dollars per node-hour.")
    max_node_age: Span = "24h"
    lease: Span | None = Field(default=None, description="How long a node lives without word from its job.")
    store: Text | None = Field(default=None, description="The folder for checkpoints and results.")
    image: Text | None = None
    disk: Text | None = None
    identity: Text | None = None
    setup: list[str] = []
    env: dict[str, Text] = Field(default={}, description="May name Secret blocks, as prefect.yaml does.")
    labels: dict[str, Text] = {}
    options: dict[str, Any] = Field(default={}, description="The back end's own.")

    def __init__(self, /, **fields: Any) -> None:
        block_keys = {key: fields.pop(key) for key in list(fields) if key.startswith(_BLOCK_KEYS)}
        given = known_fields(type(self), fields)
        if "backend" not in given:
            raise UsageError('"backend" is missing; add, for example, "backend: emulator"')
        try:
            super().__init__(**given, **block_keys)
        except ValidationError as error:
            raise UsageError(explain(error)) from None
        backend_class(self.backend)
        if self.min_nodes > self.max_nodes:
            raise UsageError(
                f"min_nodes ({self.min_nodes}) is above max_nodes ({self.max_nodes}); raise max_nodes, or lower it"
            )
        if self.lease is not None and seconds(self.lease) < 2:
            raise UsageError(f"lease is {self.lease}, too short for a node to start in; give 2s or more")
        if not seconds(self.max_node_age):
            raise UsageError('max_node_age is 0; give the longest that a node may live, such as "24h"')

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """Reads a YAML pool file. Relative paths in it count from its own folder."""
        file = Path(path).expanduser()
        with place(path):
            pool = cls(**{"name": file.stem, **known_fields(cls, read_yaml(file))})
            folder = file.absolute().parent
            if pool.store and "://" not in pool.store:
                pool.store = str(folder / Path(pool.store).expanduser())
            with place("options"):
                pool.options = backend_class(pool.backend).check_options(pool.options, folder)
        return pool
