"""Task runs that a killed flow process left in Running."""

from collections.abc import Iterable
from contextlib import suppress
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.states import Crashed


def mark_crashed(flow_run: FlowRun, of_subflows: Iterable[str]) -> None:
    """Those of the flow run's earlier tries, and those given by id. The job goes on even if this fails."""
    running = {"type": {"any_": ["RUNNING"]}}
    of_flow_run = FlowRunFilter.model_validate({"id": {"any_": [flow_run.id]}})
    with suppress(Exception), get_client(sync_client=True) as client:
        found = client.read_task_runs(
            flow_run_filter=of_flow_run, task_run_filter=TaskRunFilter.model_validate({"state": running})
        )
        earlier = {run.id for run in found if run.flow_run_run_count < flow_run.run_count}
        for task_run in earlier | set(map(UUID, of_subflows)):
            client.set_task_run_state(task_run, Crashed(message="The flow's process died."), force=True)
