"""The types of nested JSON values, merged so that the order and grouping of the rows make no difference."""

from typing import Any

from prefect_spot_flows.sql_etl.engine import identifier

# As DuckDB's json_structure gives it: a type's name, a list of one shape, or a dict of shapes.
Shape = Any

INTEGERS = ("BIGINT", "UBIGINT", "HUGEINT")
MAX_FIELDS = 200  # an object with more keys than this is a map, not a record


def merge(left: Shape, right: Shape) -> Shape:
    if left == "NULL" or right == "NULL":
        return right if left == "NULL" else left
    if isinstance(left, dict) and isinstance(right, dict):
        merged = {key: merge(left.get(key, "NULL"), right.get(key, "NULL")) for key in left | right}
        return merged if len(merged) <= MAX_FIELDS else "JSON"
    if isinstance(left, list) and isinstance(right, list):
        return [merge(left[0], right[0])]
    if left == right or (left in INTEGERS and right in INTEGERS):
        return left
    return "DOUBLE" if all(side in (*INTEGERS, "DOUBLE") for side in (left, right)) else "JSON"


def type_of(shape: Shape) -> str:
    if isinstance(shape, list):
        return f"{type_of(shape[0])}[]"
    if isinstance(shape, dict):
        # A struct's field names are not empty, and differ in more than letter case.
        if not len(shape) == len({key.lower() for key in shape if key}) <= MAX_FIELDS:
            return "JSON"
        return (
            "STRUCT(" + ", ".join(f"{identifier(key)} {type_of(shape[key])}" for key in sorted(shape)) + ")"
        )
    return "BIGINT" if shape in INTEGERS else "VARCHAR" if shape == "NULL" else str(shape)
