"""The folder that holds the ledger, the default store and the emulator's state."""

import os
from pathlib import Path

from platformdirs import user_data_path

from prefect_spot.errors import SpotError


def home() -> Path:
    folder = Path(os.environ.get("PREFECT_SPOT_HOME") or user_data_path("prefect-spot")).expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SpotError(
            f"cannot make the home folder {folder}: {error.strerror}; "
            "set PREFECT_SPOT_HOME to a folder that you can write to"
        ) from None
    return folder.resolve()


def log_file(job_id: str) -> Path:
    (home() / "logs").mkdir(mode=0o700, exist_ok=True)
    return home() / "logs" / f"{job_id}.log"
