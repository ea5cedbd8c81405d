"""How much host memory this job may still take."""

from pathlib import Path

import psutil

# Where each version of control groups keeps a group's limit, and its name for memory that is not cache.
HIERARCHIES = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def available_memory(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """Slurm and containers kill a job at its control group's limit, however much the node has free."""
    room = [psutil.virtual_memory().available]
    for line in membership.read_text(encoding="utf-8").splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in HIERARCHIES:
            continue
        mount, limit_file, used = HIERARCHIES[controller]
        own = Path(path.lstrip("/"))
        for group in (root / mount / each for each in (own, *own.parents)):
            if (group / limit_file).exists() and (limit := (group / limit_file).read_text().strip()) != "max":
                usage = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
                room.append(int(limit) - int(usage.get(used, 0)))
    return min(room)
