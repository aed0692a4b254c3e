"""Binary search in sorted integers."""

import treadle as wp


@wp.func
def first_at_least(values: wp.array[int], start: int, end: int, wanted: int) -> int:
    while start < end:
        middle = start + ((end - start) >> 1)
        if values[middle] < wanted:
            start = middle + 1
        else:
            end = middle
    return start
