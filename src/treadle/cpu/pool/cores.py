"""How many cores this process may keep busy."""

import functools
import math
import os


def usable_cores() -> int:
    """The number of cores that the affinity mask and the control group's CPU quota allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, cgroup_quota()))


@functools.cache
def cgroup_quota(membership: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup") -> float:
    """The tightest quota, in cores, of this process's control group and its ancestors; infinite if none has one."""
    quota = math.inf
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 lists no controllers, and version 1 has a folder for each set of them.
        parts = [part for part in group.split("/") if part]
        for depth in range(len(parts) + 1):
            quota = min(quota, _quota_of(os.path.join(mount, controllers, *parts[:depth])))
    return quota


def _quota_of(folder: str) -> float:
    words = _read(f"{folder}/cpu.max").split() or [_read(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")]
    try:
        quota, period = map(int, words)
    except ValueError:  # "max", or no such files
        return math.inf
    return quota / period if quota > 0 and period > 0 else math.inf


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""
