import os

import pytest
from prefect import get_run_logger, task

from prefect_spot import checkpoint, resumable, testing


class Tally:
    count = 0

    def add(self):
        self.count += 1


@task
def count_up(items, keep_tally=True):
    tally, processes = Tally(), []
    get_run_logger().info("needs no server")
    for _ in resumable(range(items), state=(processes, tally) if keep_tally else processes):
        tally.add()
        processes.append(os.getpid())
    return tally.count, [pid == processes[0] for pid in processes]


def test_the_task_is_killed_after_that_many_saves_and_ends_in_another_process():
    assert testing.rehearse(count_up, {"items": 5}, after=2) == (5, [True, True, False, False, False])


def test_it_shows_a_slip_that_the_loop_cannot_see():
    assert testing.rehearse(count_up, {"items": 5, "keep_tally": False})[0] == 4


def test_it_fails_if_nothing_was_interrupted():
    with pytest.raises(AssertionError, match="nothing was interrupted"):
        testing.rehearse(count_up, {"items": 2}, after=5)


def test_the_tasks_own_exception_arrives_as_itself():
    async def fails_when_resumed():
        file = checkpoint.directory() / "mark"
        if file.exists():
            raise KeyError(file.read_text())
        file.write_text("from the first process")
        checkpoint.save()

    with pytest.raises(KeyError, match="from the first process"):
        testing.rehearse(fails_when_resumed, {})
