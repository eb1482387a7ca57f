"""The same flows under Prefect's default runner and under ours: equal results, states and logs."""

import asyncio
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import traceback
import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from prefect import allow_failure, flow, get_client, get_run_logger, runtime, tags, task, unmapped
from prefect.artifacts import Artifact, create_markdown_artifact
from prefect.assets import add_asset_metadata, materialize
from prefect.blocks.system import Secret
from prefect.cache_policies import INPUTS
from prefect.client.schemas.filters import FlowRunFilter, LogFilter
from prefect.concurrency.sync import concurrency
from prefect.context import AssetContext
from prefect.events import emit_event
from prefect.events.worker import EventsWorker
from prefect.futures import as_completed, wait
from prefect.logging.handlers import APILogWorker
from prefect.states import Completed, Failed
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.transactions import get_transaction, transaction
from prefect.utilities.annotations import quote
from prefect.variables import Variable

from drills import live_nodes, pool, view
from prefect_spot import SpotTaskRunner, needs
from waiting import wait_until

pytestmark = pytest.mark.usefixtures("prefect_server")
CASES = []
IMPORTED_BY = os.getpid()  # a constant that another import of this module would not repeat


def case(expected, **flow_options):
    def register(fn):
        CASES.append(pytest.param(flow(fn, **flow_options), expected, id=fn.__name__))

    return register


def tick(folder, name):
    """How many times this has been called, counted across processes."""
    with Path(folder, name).open("a") as file:
        file.write(".")
        return file.tell()


def outcome(future):
    future.wait()
    value = future.result(raise_on_failure=False) if future.state.is_final() else None
    return future.state.name, (type(value), value.args) if isinstance(value, Exception) else value


class Refused(Exception):
    def __init__(self, code, *, why):
        super().__init__(f"{code}: {why}")
        self.code = code


@dataclass
class Point:
    x: int

    @task
    def moved(self, by):
        return Point(self.x + by)


@task
def add(a, b=1):
    return a + b


@task
def echo(*values, **named):
    return values, named


@task
def refuse(code):
    raise Refused(code, why="no") from KeyError("cause")


@task
async def add_later(a, b):
    await asyncio.sleep(0)
    return a + b


@task
def count(folder, name="count"):
    return tick(folder, name)


@needs()
def needy_add(a, b):
    return a + b


@case([3, [11, 12], [5, 7], ((1, 2), {"k": 3}), Point(3), []])
def submit_and_map(folder):
    return [
        add.submit(1, 2).result(),
        add.map([1, 2], unmapped(10)).result(),
        add.map([1, 2], [4, 5]).result(),
        echo.submit(1, 2, k=3).result(),
        Point(1).moved.submit(2).result(),
        add.map([]).result(),
    ]


@case([4, (([2, {"deep": 2}],), {}), [3, 4], (([1],), {})])
def futures_as_inputs(folder):
    two = add.submit(1)
    return [
        add.submit(two, two).result(),
        echo.submit([two, {"deep": two}]).result(),
        add.map(add.map([1, 2])).result(),
        echo.submit(quote([1])).result(),
    ]


@case([1, 2, 3, 4])
def equal_calls_each_run_and_wait_for_orders_them(folder):
    futures = [count.submit(folder)]
    for _ in range(3):
        futures.append(count.submit(folder, wait_for=[futures[-1]]))
    return [future.result() for future in futures]


@case(
    [("Failed", (Refused, ("7: no",))), ("NotReady", None), ("NotReady", None), "Refused", ("Completed", 2)]
)
def failure_upstream(folder):
    failed = refuse.submit(7)
    name = task(lambda error: type(error).__name__, name="name")
    return [
        outcome(failed),
        outcome(add.submit(failed)),
        outcome(add.submit(1, wait_for=[failed])),
        name.submit(allow_failure(failed)).result(),
        outcome(add.submit(1, wait_for=[allow_failure(failed)])),
    ]


@case((7, KeyError, 'raise Refused(code, why="no") from KeyError("cause")', __file__))
def an_exception_arrives_as_itself_with_its_traceback(folder):
    try:
        refuse.submit(7).result()
    except Refused as error:
        deepest = traceback.extract_tb(error.__traceback__)[-1]
        return error.code, type(error.__cause__), deepest.line, deepest.filename


@case((["quick", "slow"], 2))
def as_completed_and_wait(folder):
    @task
    def slow():
        wait_until(Path(folder, "go").exists)
        return "slow"

    futures, order = [slow.submit(), task(lambda: "quick", name="quick").submit()], []
    for future in as_completed(futures):
        order.append(future.result())
        Path(folder, "go").touch()
    return order, len(wait(futures).done)


@case([3, [2, 3], 5, [3, 7], 2])
async def async_flow_and_tasks(folder):
    @task
    @needs()
    async def needy(a, b):
        return await add_later(a, b)

    return [
        add_later.submit(1, 2).result(),
        add_later.map([1, 2], 1).result(),
        await add_later(2, 3),
        list(await asyncio.gather(needy(1, 2), needy(3, 4))),
        add.submit(1).result(),
    ]


@case([("Completed", 3), ("Failed", (ValueError, (2,))), ("Failed", (ValueError, (1,))), ("Completed", "ok")])
def retries(folder):
    @task(retries=2, retry_delay_seconds=0.1)
    def third_time(name):
        if tick(folder, name) < 3:
            raise ValueError(runtime.task_run.run_count)
        return runtime.task_run.run_count

    @task(retries=1)
    def by_state():
        return Failed(message="not yet") if tick(folder, "state") == 1 else Completed(data="ok")

    return [
        outcome(third_time.submit("a")),
        outcome(third_time.with_options(retries=1).submit("b")),
        outcome(third_time.with_options(retry_condition_fn=lambda *_: False).submit("c")),
        outcome(by_state.submit()),
    ]


@case([("TimedOut", "Task run exceeded timeout of 0.5 second(s)", "TaskRunTimeoutError"), 2, "in time"])
def timeouts(folder):
    @task(timeout_seconds=0.5, retries=1)
    async def endless():
        tick(folder, "tries")
        await asyncio.sleep(100)

    future = endless.submit()
    error = future.result(raise_on_failure=False)
    quick = task(lambda: "in time", name="quick", timeout_seconds=30).submit().result()
    return [(future.state.name, future.state.message, type(error).__name__), tick(folder, "tries") - 1, quick]


@case([("Completed", 1), ("Cached", 1), ("Completed", 1), ("Completed", 2)])
def caching(folder):
    cached = count.with_options(cache_policy=INPUTS)
    return [
        outcome(cached.submit(folder)),
        outcome(cached.submit(folder)),
        outcome(cached.submit(folder, "other")),
        outcome(cached.with_options(refresh_cache=True).submit(folder)),
    ]


@case([("add", "Running"), ("add", "Completed"), ("refuse", "Failed")])
def hooks(folder):
    seen = []

    def note(task, task_run, state):
        seen.append((task.name, state.name))

    add.with_options(on_completion=[note], on_running=[note]).submit(1).wait()
    refuse.with_options(on_failure=[note]).submit(1).wait()
    return seen


@case(["commit nested a", "commit a from the flow", "rollback b from the flow", "rollback nested b"])
def transactions(folder):
    log = Path(folder, "log")

    def note(verb):
        def hook(txn):
            with log.open("a") as file:
                print(verb, txn.get("what"), file=file)

        return hook

    @task
    def nested(name):
        get_transaction().set("what", name)

    @task
    def write(name):
        get_transaction().set("what", f"{name} {get_transaction().get('origin')}")
        nested(name)

    for verb in ("commit", "rollback"):
        getattr(write, f"on_{verb}")(note(verb))
        getattr(nested, f"on_{verb}")(note(f"{verb} nested"))
    for name in "ab":
        with pytest.raises(Refused) if name == "b" else tags(), transaction() as txn:
            txn.set("origin", "from the flow")
            write.submit(name).result()
            if name == "b":
                refuse.submit(1).result()
    return log.read_text().splitlines()


@case(2, retries=1)
def a_rolled_back_task_runs_again_on_the_flows_retry(folder):
    with transaction():
        runs = count.submit(folder).result()
        if runtime.flow_run.run_count == 1:
            raise ValueError
    return runs


@case((2, 2), retries=1)
def a_failed_task_runs_again_on_the_flows_retry(folder):
    @task
    def second_time():
        assert tick(folder, "tries") == 2
        return 2

    return add.submit(1).result(), second_time.submit().result()


@case(["from-block", "own"])
def task_tags(folder):
    with tags("from-block"):
        return task(lambda: sorted(runtime.task_run.tags), name="tagged", tags=["own"]).submit().result()


@case([1, 2, 5, 7, 3])
def subflows_and_direct_calls(folder):
    from prefect.context import FlowRunContext

    @flow(task_runner=FlowRunContext.get().task_runner)
    def with_runner():
        return count.submit(folder).result()

    @flow
    def plain():
        return task(needy_add).submit(add.submit(1), 3).result()

    return [with_runner(), with_runner(), plain(), task(needy_add)(3, 4), add(1, 2)]


@case([2, [2, 3], 5, "inner"])
def nested_tasks_and_flows(folder):
    @flow(task_runner=SpotTaskRunner() if live_nodes() else None)
    def inner():
        return task(lambda: runtime.flow_run.flow_name, name="name").submit().result()

    @task
    def outer():
        return [add(1), add.map([1, 2]).result(), asyncio.run(add_later(2, 3)), inner()]

    return outer.submit().result()


@case("logged", log_prints=True)
def logs(folder):
    @task(log_prints=None)
    def talk():
        get_run_logger().warning("parity: %s and %d%%", "logger", 100)
        get_run_logger().debug("parity: too quiet")
        print("parity: printed", "naïvely")
        try:
            raise KeyError("parity")
        except KeyError:
            get_run_logger().exception("parity: caught")
        logging.getLogger("some.library").warning("not for Prefect")
        return "logged"

    return talk.submit().result()


@case(["named-5", "look", {"x": 5}, "prefect-runtime", True, True, True])
def prefect_runtime(folder):
    @task(task_run_name="named-{x}")
    def look(x):
        run, flow_run = runtime.task_run, runtime.flow_run
        own = [run.name, run.task_name, run.parameters, flow_run.flow_name]
        return own, run.id, (flow_run.id, flow_run.name, flow_run.scheduled_start_time), flow_run.parameters

    future = look.submit(5)
    own, task_run_id, of_flow, parameters = future.result()
    here = (runtime.flow_run.id, runtime.flow_run.name, runtime.flow_run.scheduled_start_time)
    return [*own, task_run_id == str(future.task_run_id), of_flow == here, parameters == {"folder": folder}]


@case(["hush", "hush", "ValueError", {"a": 1}, "# made on a node", True])
def prefects_api(folder):
    name = f"parity-{uuid.uuid4().hex}"
    Secret(value="hush").save(name)

    @task
    def call():
        with pytest.raises(ValueError) as missing:
            Secret.load("no-such-secret")
        Variable.set(name, {"a": 1})
        create_markdown_artifact("# made on a node", key=name)
        with concurrency("no-such-limit"):
            return Secret.load(name).get(), missing.typename

    @task
    async def call_async():
        return (await Secret.aload(name)).get()

    future = call.submit()
    secret, missing = future.result()
    with get_client(sync_client=True) as client:
        is_linked = any(each.task_run_id == future.task_run_id for each in client.read_artifacts())
    return [
        secret,
        call_async.submit().result(),
        missing,
        Variable.get(name),
        Artifact.get(name).data,
        is_linked,
    ]


@case(({"n": 1}, {"s3://parity/table": {"rows": 3}}))
def events_and_assets(folder):
    name = f"parity.{uuid.uuid4().hex}"
    seen = {}

    @materialize(
        "s3://parity/table", on_commit=[lambda _: seen.update(AssetContext.get().materialization_metadata)]
    )
    def emit():
        add_asset_metadata("s3://parity/table", {"rows": 3})
        emit_event(event=name, resource={"prefect.resource.id": name}, payload={"n": 1})

    emit.submit().result()
    with get_client(sync_client=True) as client:
        query = {"filter": {"event": {"name": [name]}}}
        found = wait_until(lambda: client.request("POST", "/events/filter", json=query).json()["events"])
    return found[0]["payload"], seen


@case([True, 7.0, True, [1, 2], [0, 1], [1, 4], "out\n"])
def values_and_processes(folder):
    @dataclass
    class Local:
        x: int

    @task
    def change(array):
        array[0] = 7
        return array

    @task
    def in_processes():
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as workers:
            return list(workers.map(pow, [1, 2], [2, 2]))

    @task
    def generate():
        yield from range(2)

    run = task(lambda: subprocess.check_output([sys.executable, "-c", "print('out')"], text=True), name="run")
    return [
        task(lambda value: Local(value.x + 1), name="local").submit(Local(1)).result() == Local(2),
        float(change.submit(np.zeros(1_000_000)).result().sum()),
        task(lambda: IMPORTED_BY, name="constant").submit().result() == os.getpid(),
        task(lambda a, b: a.append(2) or b, name="alias").submit(*[[1]] * 2).result(),
        list(generate()),
        in_processes.submit().result(),
        run.submit().result(),
    ]


class Settings:
    IMPORTED_BY = os.getpid()

    def __init__(self):
        self.made_by, self.scale = os.getpid(), 1


SETTINGS = Settings()


@task
def configured():
    return Settings.IMPORTED_BY, SETTINGS.made_by, SETTINGS.scale


@case([[2, 3, 2], True])
def module_level_values_are_those_at_home(folder):
    seen = []
    for SETTINGS.scale in (2, 3, 2):
        seen.append(configured.submit().result())
    return [[scale for *_, scale in seen], seen[0][:2] == (os.getpid(), os.getpid())]


@case(list(range(6)))
def an_argument_that_changes_after_submit(folder):
    @task
    def read(settings, _):
        return settings["rate"]

    settings, futures = {}, []
    for settings["rate"] in range(6):
        futures.append(read.submit(settings, allow_failure(1)))
        if not live_nodes():  # the default runner reads an argument only when its thread gets to it
            wait(futures[-1:], timeout=0.5)
    return [future.result() for future in futures]


@case(None)
def tasks_that_nobody_waits_for_still_finish(folder):
    @task
    def late():
        Path(folder, "began").touch()
        time.sleep(1)

    late.submit()
    wait_until(Path(folder, "began").exists)


def observe(flow, runner, folder):
    """What a user can see of a run: its state, its result, its task runs and its logs."""
    folder.mkdir()
    label = uuid.uuid4().hex
    with_runner = flow.with_options(task_runner=runner, version=label)
    state = with_runner(str(folder), return_state=True)
    state = asyncio.run(state) if asyncio.iscoroutine(state) else state
    EventsWorker.drain_all()
    APILogWorker.drain_all()
    by_flow_run = {"any_": [state.state_details.flow_run_id]}
    with get_client(sync_client=True) as client:
        logs = client.read_logs(LogFilter(flow_run_id=by_flow_run))

    def task_runs():
        with get_client(sync_client=True) as client:
            runs = client.read_task_runs(flow_run_filter=FlowRunFilter(id=by_flow_run))
        states = [
            (run.name.partition("-")[0], run.state_name, run.run_count, *sorted(run.tags)) for run in runs
        ]
        return Counter(states)

    lines = [(log.level, log.message.partition("\n")[0], bool(log.task_run_id)) for log in logs]
    return state, [line for line in lines if line[1].startswith("parity")], task_runs


@pytest.mark.parametrize(("flow", "expected"), CASES)
def test_both_runners_give_the_same(flow, expected, tmp_path):
    default_state, default_logs, default_runs = observe(flow, ThreadPoolTaskRunner(), tmp_path / "default")
    runner = SpotTaskRunner(pool(machine_types=["large"]))
    spot_state, spot_logs, spot_runs = observe(flow, runner, tmp_path / "spot")

    assert default_state.result(_sync=True) == expected
    assert spot_state.result(_sync=True) == expected
    assert spot_logs == default_logs
    assert bool(spot_logs) == (flow.name == "logs")

    def have_settled():
        default, spot = default_runs(), spot_runs()
        return default and default == spot and not any(key[1] in ("Running", "Pending") for key in spot)

    try:
        wait_until(have_settled, timeout=30)
    finally:
        assert spot_runs() == default_runs()
    assert view("report")["state"] == "completed"
    assert live_nodes() == []


def test_a_failed_flow_fails_with_the_tasks_own_exception():
    @flow(task_runner=SpotTaskRunner(pool()))
    def failing():
        return refuse.submit(3).result()

    with pytest.raises(Refused, match="3: no"):
        failing()
    assert view("report")["state"] == "failed"
    assert [thread.name for thread in threading.enumerate() if thread.name.startswith("spot-")] == []
