"""The checkpointed tasks. All that their loops carry from item to item is in `state`."""

from collections.abc import Callable

import duckdb
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_spot import SpotError, resumable
from prefect_spot_flows.sql_etl.engine import cause, open_engine
from prefect_spot_flows.sql_etl.output import Staged, stage
from prefect_spot_flows.sql_etl.pieces import Item, check_unchanged, fetch
from prefect_spot_flows.sql_etl.plan import Recipe
from prefect_spot_flows.sql_etl.scan import select_rows
from prefect_spot_flows.sql_etl.survey import Survey, survey_item

AfterItem = Callable[[], object] | None


@task(cache_policy=NO_CACHE)
def survey_items(items: list[Item], after_item: AfterItem = None) -> list[Survey]:
    surveys: list[Survey] = []
    for item in resumable(items, state=surveys):
        surveys.append(survey_item(item))
        if after_item:
            after_item()
    return surveys


@task(cache_policy=NO_CACHE)
def transform_items(items: list[Item], recipe: Recipe, after_item: AfterItem = None) -> list[Staged]:
    staged: list[Staged] = []
    for item in resumable(items, state=staged):
        staged.extend(transform_item(item, recipe))
        if after_item:
            after_item()
    return staged


def transform_item(item: Item, recipe: Recipe) -> list[Staged]:
    check_unchanged(item)
    with open_engine() as engine:
        rows = select_rows([fetch(piece, engine.scratch) for piece in item], recipe.columns)
        try:
            select = recipe.query.prepare(engine, rows)
            staged = stage(engine, select, recipe.destination, recipe.query.partition_by)
        except duckdb.Error as error:
            place = f"{item[0].input.file}" + f" or the {len(item) - 1} file(s) after it" * (len(item) > 1)
            raise SpotError(f"sql failed on {place}: {cause(error)}; correct the query or the data") from None
    check_unchanged(item)
    return staged
