"""Everything that happens before a row is written, so that a mistake is found before money is spent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from logging import Logger, LoggerAdapter

from prefect_spot import SpotError
from prefect_spot_flows.sql_etl.engine import open_engine
from prefect_spot_flows.sql_etl.inputs import Input, inspect_files
from prefect_spot_flows.sql_etl.listing import Format, Place, find_files
from prefect_spot_flows.sql_etl.output import check_writable
from prefect_spot_flows.sql_etl.pieces import Item, Piece, gather, make_items
from prefect_spot_flows.sql_etl.query import Query, check_query, split_statements
from prefect_spot_flows.sql_etl.scan import Column, WrongTypes
from prefect_spot_flows.sql_etl.schema import settle_columns
from prefect_spot_flows.sql_etl.storage import Folder, folder_at
from prefect_spot_flows.sql_etl.survey import Survey, survey_inputs, survey_item

ITEM_BYTES = 128 << 20
SURVEY_AT_HOME_BYTES = 128 << 20  # quicker than starting a node
FIRST_ROWS = 10_000


@dataclass(frozen=True)
class Recipe:
    """What is the same for every item."""

    columns: tuple[Column, ...]
    query: Query
    destination: Folder


def survey_at_home(items: list[Item]) -> list[Survey]:
    """Nothing is checkpointed here, so small items are read together."""
    return [survey_item(item) for item in gather([piece for item in items for piece in item], ITEM_BYTES)]


def plan(
    source: Place | Sequence[Place],
    sql: str,
    destination: Place,
    partition_by: str | Sequence[str] | None = None,
    *,
    logger: "Logger | LoggerAdapter[Logger]",
    text_columns: Sequence[str] | None = None,
    item_bytes: int = ITEM_BYTES,
    survey_on_nodes: Callable[[list[Item]], list[Survey]] = survey_at_home,
) -> tuple[Recipe, list[Item]]:
    if not destination:
        raise SpotError("destination is empty; name a folder or a bucket URL")
    split_statements(sql)  # a syntax error needs no look at the files
    folder, partitions, as_text = folder_at(str(destination)), _names(partition_by), _names(text_columns)
    with open_engine() as engine:
        inputs = inspect_files(engine, find_files(source, folder, logger.warning), logger.warning)
        check_writable(folder, engine.scratch)

    if inputs[0].format == Format.PARQUET:
        survey = Survey()
    elif sum(one.file.size for one in inputs) <= SURVEY_AT_HOME_BYTES:
        inputs, survey = survey_inputs(inputs, item_bytes, survey_at_home)
    elif _fits_first_rows(inputs[0], sql, partitions, as_text):
        inputs, survey = survey_inputs(inputs, item_bytes, survey_on_nodes)
    else:
        logger.info("the first rows leave the types in doubt; reading the rest here before a node is started")
        inputs, survey = survey_inputs(inputs, item_bytes, survey_at_home)

    columns = settle_columns(inputs, survey, as_text, logger.warning)
    query = check_query(sql, columns, partitions)
    items = [tuple(map(Piece, inputs))] if query.whole_because else make_items(inputs, item_bytes)
    return Recipe(columns, query, folder), items


def _names(columns: str | Sequence[str] | None) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(columns or ())


def _fits_first_rows(first: Input, sql: str, partitions: tuple[str, ...], as_text: tuple[str, ...]) -> bool:
    """Raises for a mistake that no later row can put right; returns False for one that a later row might."""
    sample = survey_item((Piece(first, first_rows=FIRST_ROWS),))
    try:
        check_query(sql, settle_columns([first], sample, as_text, lambda _: None), partitions)
    except SpotError as error:
        if first.format == Format.CSV and not isinstance(error, WrongTypes):
            raise
        return False
    return True
