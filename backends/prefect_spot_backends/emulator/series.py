"""A value that changes in steps: (market second, value) pairs, the first at 0. The last value holds."""

from bisect import bisect_right
from operator import itemgetter

Series = list[tuple[float, float]]


def between(series: Series, start: float, end: float) -> Series:
    """The step in force at `start`, and those that begin until `end`."""
    first, last = (bisect_right(series, time, key=itemgetter(0)) for time in (start, end))
    return series[max(first - 1, 0) : max(last, 1)]


def value_at(series: Series, time: float) -> float:
    return between(series, time, time)[0][1]
