"""Watches a program on a node: stores its checkpoint folder when that is whole, and tells it when to leave.

The program writes to a folder of its own. That is copied to `checkpoint.directory()` only while the program
is paused with none of the files open for writing, or after it has left in good order.
"""

import shutil
import signal
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic, sleep

from prefect_spot import checkpoint
from prefect_spot.progress.attempt import Attempt, Leaving, log
from prefect_spot.splitting.program import Program, files_being_written, send

POLL = 0.05
_LULL = 0.2  # seconds without a change, after which a checkpoint of several files is taken to be complete
_WAIT_FOR_LULL = 1.0
_GRACE = 30.0  # seconds to leave in, where no notice sets the time
_WARN_AFTER = 60.0


class Supervisor:
    def __init__(self, attempt: Attempt, folder: Path) -> None:
        """Fills `folder` with the last checkpoint."""
        self._attempt = attempt
        self._folder = folder
        _mirror(checkpoint.directory(), folder)
        self._stored = self._seen = _listing(folder)
        self._changed_at = self._try_at = 0.0
        self._has_warned = False
        self._unsaved_since: float | None = None
        self._open_files: list[str] = []

    def watch(self, program: Program) -> None:
        """Returns when the program has ended by itself, and ends the attempt if it was signalled."""
        pacer, leave_at = self._attempt.pacer, inf
        while not program.has_ended(within=POLL):
            now = monotonic()
            if pacer.node_ends_at is not None and leave_at == inf:
                # It may be about to finish, but most of the notice is for its save, whose length is unknown.
                leave_at = now + (pacer.node_ends_at - now) / 10
            if now >= leave_at or pacer.must_leave(now) or self._attempt.has_left:
                return self._see_off(program)
            if checkpoint.due() and self._has_settled(_WAIT_FOR_LULL):
                self._snapshot(program)
        return None

    def _snapshot(self, program: Program) -> None:
        if self._seen == self._stored or monotonic() < self._try_at:
            return
        with program.paused() as family:
            if program.process.poll() is not None:  # it may have crashed in the middle of a file
                return
            self._open_files = files_being_written(family, self._folder)
            is_copied = not self._open_files and self._copy()
        if is_copied:
            self._save()
        elif self._open_files and self._unsaved_since:
            waited = monotonic() - self._unsaved_since
            self._try_at = monotonic() + min(waited / 20, 1)  # each look pauses the program
            if waited > _WARN_AFTER:
                self._warn_of_open_file()

    def _see_off(self, program: Program) -> None:
        wait_until = monotonic() + self._time_left() / 3
        patience = min(_WAIT_FOR_LULL, self._time_left() / 10)
        while True:
            is_late = monotonic() >= wait_until
            if is_late or self._has_settled(patience):
                with program.paused() as family:
                    if program.process.poll() is not None:
                        return
                    self._open_files = files_being_written(family, self._folder)
                    if is_late or not self._open_files:
                        is_copied = not self._open_files and self._copy()
                        send(family, signal.SIGTERM)
                        break
            program.has_ended(within=POLL / 5)
        if is_copied:  # in case it does not leave in time
            self._save()
        if self._leaves_in_good_order(program) and self._copy():
            self._save()
        self._attempt.leave()

    def _leaves_in_good_order(self, program: Program) -> bool:
        give_up_at = monotonic() + self._time_left() - POLL
        while not program.has_ended(within=POLL) or program.family():
            if monotonic() >= give_up_at:
                log.warning("the program did not end in time after SIGTERM; what it wrote since is not kept")
                return False
            sleep(POLL / 5)
        # The signal may have cut these short, unless the program went on to rename or remove them.
        self._open_files = [file for file in self._open_files if Path(file).exists()]
        if self._open_files:
            self._warn_of_open_file()
        has_crashed = program.process.returncode < 0 and program.process.returncode != -signal.SIGTERM
        return not self._open_files and not has_crashed

    def _time_left(self) -> float:
        pacer = self._attempt.pacer
        if pacer.node_ends_at is None:
            return _GRACE
        return max(0, pacer.node_ends_at - monotonic() - 1.5 * (pacer.save_time or 0))

    def _has_settled(self, patience: float) -> bool:
        """True also of a folder that has changed without a lull for `patience` seconds."""
        now, listing = monotonic(), _listing(self._folder)
        if listing != self._seen:
            self._seen, self._changed_at = listing, now
        if listing == self._stored:
            return True
        self._unsaved_since = self._unsaved_since or now
        return now - self._changed_at >= _LULL or now - self._unsaved_since >= patience

    def _copy(self) -> bool:
        """False if there is nothing new."""
        if (listing := _listing(self._folder)) == self._stored:
            return False
        _mirror(self._folder, checkpoint.directory())
        self._stored = self._seen = listing
        self._unsaved_since = None
        return True

    def _save(self) -> None:
        with suppress(Leaving):  # the program has to be seen off first
            checkpoint.save()

    def _warn_of_open_file(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        log.warning(
            "the program has %s open for writing, so its checkpoint folder is not stored; close each file there "
            "once it is written, and keep logs elsewhere",
            Path(self._open_files[0]).relative_to(self._folder),
        )


def _listing(folder: Path) -> dict[Path, tuple[int, ...]]:
    listing: dict[Path, tuple[int, ...]] = {}
    with suppress(FileNotFoundError):  # it is changing, which the next look will show
        for path in folder.rglob("*"):
            status = path.lstat()
            listing[path] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return listing


def _mirror(source: Path, target: Path) -> None:
    shutil.rmtree(target)
    shutil.copytree(source, target, symlinks=True)
    for link in filter(Path.is_symlink, target.rglob("*")):  # such as "latest", by its absolute path
        if (aim := link.readlink()).is_relative_to(source):
            link.unlink()
            link.symlink_to(target / aim.relative_to(source))
