"""The ETL flow for a schedule: each run does the day before the one that it was scheduled on."""

from datetime import date, timedelta
from zoneinfo import ZoneInfo, available_timezones

from prefect import flow, get_run_logger
from prefect.runtime import flow_run

from prefect_spot import SpotError, SpotTaskRunner
from prefect_spot_flows.sql_etl.flow import Summary, run_etl


@flow(task_runner=SpotTaskRunner())
def daily_etl(
    source: str,
    sql: str,
    destination: str,
    partition_by: str | list[str] | None = None,
    *,
    timezone: str = "UTC",
    day: date | None = None,
    text_columns: list[str] | None = None,
) -> Summary:
    """Runs the ETL flow for one day, which stands as `{day}` in the source, the SQL and the destination.

    Args:
        source: A file, a folder or a glob.
        sql: A DuckDB query on the table `source`.
        destination: A folder with `{day}` in it, so that each day has its own.
        partition_by: The column or columns of the result that name its folders.
        timezone: Where a day begins and ends.
        day: By default, the day before the run's scheduled time, however late the run starts.
        text_columns: Columns of the source to read as text, exactly as written.
    """
    if "{day}" not in destination:
        raise SpotError(
            f'destination "{destination}" is the same every day, and a run replaces it; put {{day}} in it'
        )
    if timezone not in available_timezones():
        raise SpotError(f'unknown timezone "{timezone}"; give a name such as "UTC" or "Europe/Paris"')
    day = day or flow_run.scheduled_start_time.astimezone(ZoneInfo(timezone)).date() - timedelta(days=1)
    get_run_logger().info(f"the day is {day}")
    source, sql, destination = (text.replace("{day}", str(day)) for text in (source, sql, destination))
    return run_etl(source, sql, destination, partition_by, text_columns=text_columns)
