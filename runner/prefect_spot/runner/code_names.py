"""The digest under which each task's code is known to a job, so that a resume can keep progress after an edit."""

import threading

from prefect_spot.store.objects import Store

_KEY = "recipe/code"
_MAX_PER_TASK = 20  # closures can give one name any number of digests


class CodeNames:
    def __init__(self, store: Store, *, keeps_old_code: bool) -> None:
        self._store = store
        self._keeps_old_code = keeps_old_code
        self._earlier: dict[str, dict[str, str]] = (
            store.read_json(_KEY) if _KEY in store.keys("recipe") else {}
        )
        self._now: dict[str, dict[str, str]] = {}
        self._lock = threading.Lock()

    def of(self, task: str, digest: str) -> str:
        with self._lock:
            now, earlier = self._now.setdefault(task, {}), self._earlier.get(task, {})
            if digest not in now and len(now) < _MAX_PER_TASK:
                in_its_place = list(earlier.values())[len(now) :] if self._keeps_old_code else []
                now[digest] = earlier.get(digest) or next(iter(in_its_place), digest)
                self._store.write_json(_KEY, self._earlier | self._now)
            return now.get(digest, digest)
