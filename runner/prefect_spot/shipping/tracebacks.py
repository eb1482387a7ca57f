"""Makes an exception picklable as itself, with its traceback and its causes."""

import copyreg
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import tblib
import tblib.pickling_support


def make_picklable(error: BaseException, home_folders: Mapping[str, str]) -> None:
    """Frames will name the project's files as they are at home, where the traceback is read."""

    def reduce(frames: TracebackType) -> Any:
        level = copied = tblib.Traceback(frames)
        while level:
            code = level.tb_frame.f_code
            for here, at_home in home_folders.items():
                code.co_filename = code.co_filename.replace(here, at_home)
            level = level.tb_next
        return _rebuild, (copied,)

    tblib.pickling_support.install(error)
    copyreg.pickle(TracebackType, reduce)


def _rebuild(copied: Any) -> TracebackType | None:
    levels, level = [], copied.as_traceback()
    while level:
        levels.append(level)
        level = level.tb_next
    rebuilt = None
    for level in reversed(
        levels
    ):  # without an instruction, Python underlines nothing instead of a wrong part
        rebuilt = TracebackType(rebuilt, level.tb_frame, -1, level.tb_lineno)
    return rebuilt
