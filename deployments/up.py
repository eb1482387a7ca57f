"""Starts a Prefect server and a worker on this machine, with the deployments of this folder. Ctrl-C ends them."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from tenacity import Retrying, stop_after_delay, wait_fixed

HERE = Path(__file__).resolve().parent
PORT = os.environ.get("PORT", "4200")
URL = f"http://127.0.0.1:{PORT}"
PREFECT = [sys.executable, "-m", "prefect", "--no-prompt"]


@contextmanager
def started(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    # In a session of its own, so that Ctrl-C ends the worker before the server that it reports to.
    with subprocess.Popen([*PREFECT, *arguments], start_new_session=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.chdir(HERE)
    os.environ.update(PREFECT_API_URL=f"{URL}/api", PWD=str(HERE))
    with started("server", "start", "--host", "127.0.0.1", "--port", PORT) as server:
        is_up = Retrying(stop=stop_after_delay(120), wait=wait_fixed(0.3), reraise=True)
        if is_up(lambda: server.poll() is None and httpx.get(f"{URL}/api/health")) is False:
            sys.exit("the server did not start; if its port is taken, run: make deployments PORT=4300")
        subprocess.run(
            [*PREFECT, "work-pool", "create", "spot", "--type", "process", "--overwrite"], check=True
        )
        subprocess.run([*PREFECT, "deploy", "--all"], check=True)
        with started("worker", "start", "--pool", "spot") as worker:
            print(f"\nReady at {URL}. In another terminal:", flush=True)
            print(
                f"  PREFECT_API_URL={URL}/api {Path(sys.executable).with_name('prefect')} deployment run training/sweep"
            )
            worker.wait()


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("stopped")
