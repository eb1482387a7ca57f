"""Local folders and buckets, behind the same few operations."""

import fcntl
import io
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import obstore
from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url

STORAGE_ERRORS = (OSError, BaseError)


@dataclass(frozen=True)
class File:
    """A file as it was when it was listed. A changed file is a different argument to a task."""

    folder: "Folder"
    key: str
    size: int
    version: str

    def __str__(self) -> str:
        return f"{self.folder.address.rstrip('/')}/{self.key}"


@dataclass(frozen=True)
class LocalFolder:
    """Read and written in place, with the fsync calls that obstore's local store leaves out."""

    address: str

    def path(self, key: str = "") -> Path:
        return Path(self.address, key)

    def find(self, key: str) -> File | None:
        if not self.path(key).is_file():
            return None
        status = self.path(key).stat()
        return File(self, key, status.st_size, str(status.st_mtime_ns))

    def files(self, enter: Callable[[str], bool] = lambda _: True) -> Iterator[File]:
        """The files below here, in the subfolders whose keys `enter` accepts."""

        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise error

        for parent, folders, names in os.walk(self.address, onerror=fail, followlinks=True):
            below = Path(parent).relative_to(self.address)
            folders[:] = [name for name in folders if enter(str(below / name))]
            yield from filter(None, (self.find(str(below / name)) for name in names))

    def open(self, key: str) -> IO[bytes]:
        return self.path(key).open("rb")

    @contextmanager
    def filling(self, key: str, scratch: Path) -> Iterator[Path]:
        """Yields a new folder to write in. What it holds afterwards is durable under `key`."""
        folder = self.path(key)
        created = [parent for parent in folder.parents if not parent.exists()]
        folder.mkdir(parents=True)
        yield folder
        for path in [*folder.rglob("*"), folder, folder.parent, *(parent.parent for parent in created)]:
            _sync(path)

    def move(self, renames: dict[str, str]) -> None:
        for old, new in renames.items():
            self.path(new).parent.mkdir(parents=True, exist_ok=True)
            self.path(old).replace(self.path(new))
        for parent in {parent for new in renames.values() for parent in Path(new).parents}:
            _sync(self.path() / parent)

    def delete(self, keys: list[str]) -> None:
        for key in keys:
            self.path(key).unlink(missing_ok=True)
        for parent in {self.path(key).parent for key in keys}:
            _sync(parent)
        for parent in sorted({parent for key in keys for parent in Path(key).parents[:-1]}, reverse=True):
            with suppress(OSError):  # it holds other files
                (self.path() / parent).rmdir()

    def delete_folder(self, key: str) -> None:
        shutil.rmtree(self.path(key), ignore_errors=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path().mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.address, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems cannot lock a folder
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class Bucket:
    """A prefix in an object store, where each put is atomic and durable."""

    address: str

    def store(self) -> ObjectStore:
        return from_url(self.address, retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=30)})

    def _file(self, key: str, meta: Any) -> File:
        return File(self, key, meta["size"], meta["e_tag"] or meta["last_modified"].isoformat())

    def find(self, key: str) -> File | None:
        try:
            return self._file(key, obstore.head(self.store(), key))
        except FileNotFoundError:
            return None

    def files(self, enter: Callable[[str], bool] = lambda _: True) -> Iterator[File]:
        for page in obstore.list(self.store()):
            for meta in page:
                if all(enter(str(parent)) for parent in Path(meta["path"]).parents[:-1]):
                    yield self._file(meta["path"], meta)

    def open(self, key: str) -> IO[bytes]:
        return io.BufferedReader(_ObjectReader(self.store(), key), buffer_size=8 << 20)

    @contextmanager
    def filling(self, key: str, scratch: Path) -> Iterator[Path]:
        folder = scratch / "upload"
        folder.mkdir()
        yield folder
        store = self.store()
        for path in filter(Path.is_file, folder.rglob("*")):
            obstore.put(store, f"{key}/{path.relative_to(folder)}", path)

    def move(self, renames: dict[str, str]) -> None:
        store = self.store()
        for old, new in renames.items():
            obstore.rename(store, old, new)

    def delete(self, keys: list[str]) -> None:
        if keys:
            obstore.delete(self.store(), keys)

    def delete_folder(self, key: str) -> None:
        self.delete([meta["path"] for page in obstore.list(self.store(), key) for meta in page])

    def locked(self) -> AbstractContextManager[None]:
        return nullcontext()


Folder = LocalFolder | Bucket


class _ObjectReader(io.RawIOBase):
    """An object as the seekable stream that gzip, zipfile and io expect."""

    def __init__(self, store: ObjectStore, key: str) -> None:
        self.store, self.key, self.position = store, key, 0
        self.size = obstore.head(store, key)["size"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        length = max(0, min(len(buffer), self.size - self.position))
        if length:
            buffer[:length] = obstore.get_range(self.store, self.key, start=self.position, length=length)
            self.position += length
        return length


def local_path(place: str) -> Path | None:
    """The path that `place` names, or None for a bucket's URL."""
    if place.startswith("file://"):
        return Path(unquote(place.removeprefix("file://")))
    return None if "://" in place else Path(place).expanduser()


def folder_at(place: str) -> Folder:
    """Absolute, because tasks run in another working folder."""
    path = local_path(place)
    return Bucket(place.rstrip("/")) if path is None else LocalFolder(str(path.resolve()))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
