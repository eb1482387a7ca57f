"""Starts a job in a process of its own, which outlives the caller."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import psutil
from prefect.settings import get_current_settings

from prefect_spot.home import home, log_file
from prefect_spot.store.ownership import Process

# It reads its assignment before it loads Prefect, so that the caller does not wait for that.
_PROGRAM = "import sys; sent = sys.stdin.buffer.read(); sent or sys.exit()"
_PROGRAM += "; from prefect_spot.sdk.driver import main; main(sent)"


def start(job_id: str, assignment: dict[str, Any], on_record: Callable[[Process], None]) -> None:
    """`on_record` is called before the new process can do anything."""
    env = {**os.environ, **get_current_settings().to_environment_variables(exclude_unset=True)}
    with log_file(job_id).open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=env | {"PREFECT_SPOT_HOME": str(home())},
            start_new_session=True,
        )
    assert process.stdin is not None
    with process.stdin:
        on_record(Process(pid=process.pid, born=psutil.Process(process.pid).create_time()))
        process.stdin.write(pickle.dumps(assignment))
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
