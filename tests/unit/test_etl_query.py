"""Which SQL the ETL flow splits, and which it refuses."""

import pytest

from prefect_spot import SpotError
from prefect_spot_flows.sql_etl.query import check_query
from prefect_spot_flows.sql_etl.scan import Column

COLUMNS = (Column("n", "BIGINT", ""), Column("word", "VARCHAR", ""), Column("day", "DATE", ""))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM source",
        "SELECT 'é;' AS s, n + 1 AS m FROM SOURCE WHERE word IN ('a', 'b'); -- a comment",
        "FROM source SELECT year(day), nullif(n, 0), list_sum([n, 1]), random() -- no semicolon",
        "WITH big AS (FROM source WHERE n > 5) SELECT n FROM (FROM big)",
        "SELECT unnest(string_split(word, ' ')) FROM source",
        "WITH source AS (FROM flights) FROM source",
    ],
)
def test_row_wise_sql_is_split(sql):
    assert check_query(sql, COLUMNS, ()).whole_because is None


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM source",
        "SELECT word FROM source GROUP BY word",
        "SELECT geomean(n) FROM source",
        "SELECT DISTINCT word FROM source",
        "SELECT row_number() OVER () FROM source",
        "FROM source QUALIFY rank() OVER (ORDER BY n) = 1",
        "FROM source ORDER BY n",
        "FROM (FROM source LIMIT 5) WHERE n > 1",
        "FROM source OFFSET 1",
        "FROM source TABLESAMPLE 10%",
        "FROM source WHERE n > (SELECT avg(n) FROM source)",
        "FROM source WHERE n IN (SELECT n + 1 FROM source)",
        "FROM source a JOIN source b USING (n)",
        "FROM source POSITIONAL JOIN range(3)",
        "SELECT n FROM source UNION ALL SELECT 1",
        "WITH unused AS (FROM source) FROM range(3)",
        "SELECT 1",
        "PIVOT source ON word USING sum(n)",
        "SUMMARIZE source",
        "DESCRIBE source",
        "CREATE MACRO total(x) AS sum(x); SELECT total(n) FROM source",
        "SELECT n, now() FROM source",
        "SELECT current_date - day FROM source",
    ],
)
def test_any_other_sql_runs_whole(sql):
    assert check_query(sql, COLUMNS, ()).whole_because


def test_the_one_table_that_the_sql_does_not_define_is_the_input():
    assert check_query('WITH t AS (FROM "My Flights") FROM t', COLUMNS, ()).table == "My Flights"


def test_partition_columns_are_those_of_the_result_in_any_letter_case():
    assert check_query("SELECT n, year(day) AS Year FROM source", COLUMNS, ("YEAR",)).partition_by == (
        "Year",
    )


@pytest.mark.parametrize(
    ("sql", "partition_by", "message"),
    [
        ("SELEC n FROM source", (), "^sql: .*syntax error"),
        ("", (), "not one query"),
        ("DELETE FROM source", (), "not one query"),
        ("FROM source; FROM source", (), "not one query"),
        ("SELECT wrod FROM source", (), '"wrod" not found.*word VARCHAR'),
        ("SELECT sum(word) FROM source", (), r"sum\(VARCHAR\)"),
        ("SELECT rowid FROM source", (), "rowid"),
        ("FROM source, other", (), "there is one input"),
        ("FROM flights, planes", (), "there is one input"),
        ("FROM read_csv('other.csv')", (), "reads a file itself"),
        ("SELECT n, word FROM source", ("day",), '^partition_by: .*"day"; choose from n, word'),
        ("SELECT n FROM source", ("n",), "takes every column"),
    ],
)
def test_a_mistake_is_refused_in_one_line(sql, partition_by, message):
    with pytest.raises(SpotError, match=message) as refusal:
        check_query(sql, COLUMNS, partition_by)
    assert "\n" not in str(refusal.value)
