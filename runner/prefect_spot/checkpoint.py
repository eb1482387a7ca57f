"""Checkpoints by hand, for frameworks that write their own files.

Load what is in `directory()`. In your loop, when `due()` is true, write into it and call `save()`.
"""

import json
import mmap
import shutil
import tempfile
import time
import weakref
from pathlib import Path

from prefect_spot.progress.call import current_call
from prefect_spot.shipping.pickling import Buffer

__all__ = ["directory", "due", "save"]


def directory() -> Path:
    """A folder that holds what was last saved, and is empty at first."""
    call = current_call()
    if call.directory is None:
        if call.attempt is None:
            call.directory = Path(tempfile.mkdtemp(prefix="checkpoint-"))
            weakref.finalize(call, shutil.rmtree, call.directory, ignore_errors=True)
        else:
            call.directory = call.attempt.folder / "checkpoint"
            call.directory.mkdir()
            if call.saves_by != "resumable":
                _unpack(call.attempt.restore(), call.directory)
                call.attempt.begin_saving()
    return call.directory


def due() -> bool:
    """Whether it is time to save: at intervals, and on a notice. Never true off a node."""
    directory()
    call, now = current_call(), time.monotonic()
    if call.attempt is None:
        return False
    call.attempt.pacer.note_item(now - (call.asked_at or now))
    call.asked_at = now
    call.attempt.count(None, now)
    return call.attempt.pacer.is_due(now)


def save() -> None:
    """Stores the directory as it is now. If the task has to leave its node, this call does not return."""
    folder, call = directory(), current_call()
    call.claim("checkpoint.save")
    if call.attempt is None:
        return
    call.attempt.save(lambda: _pack(folder))
    call.asked_at = time.monotonic()
    if call.attempt.pacer.must_leave(call.asked_at):
        call.attempt.leave()


def _pack(folder: Path) -> list[Buffer]:
    paths = sorted(folder.rglob("*"))
    links = [path for path in paths if path.is_symlink() and path.resolve().is_relative_to(folder.resolve())]
    files = [path for path in paths if path.is_file() and path not in links]
    header = {
        "folders": [str(path.relative_to(folder)) for path in paths if path.is_dir() and path not in links],
        "files": [str(path.relative_to(folder)) for path in files],
        "links": {
            str(path.relative_to(folder)): str(path.resolve().relative_to(folder.resolve())) for path in links
        },
    }
    return [json.dumps(header).encode(), *map(_contents, files)]


def _contents(file: Path) -> Buffer:
    if file.stat().st_size < 1 << 24:  # each mapping holds a file descriptor
        return file.read_bytes()
    with file.open("rb") as stream:
        return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def _unpack(parts: list[Buffer] | None, folder: Path) -> None:
    header = json.loads(bytes(parts[0])) if parts else {}
    if not parts or "files" not in header:
        return
    for name in header["folders"]:
        (folder / name).mkdir()
    for name, contents in zip(header["files"], parts[1:], strict=True):
        (folder / name).write_bytes(contents)
    for name, target in header["links"].items():
        (folder / name).symlink_to(folder / target)
