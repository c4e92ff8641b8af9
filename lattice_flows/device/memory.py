"""The memory that this job may use, which on a cluster is less than the node has. It needs no JAX."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def memory_limit(root: Path = Path("/")) -> int:
    """Return the least of the machine's memory, SLURM's allowance and any control group's limit, in bytes."""
    return min(psutil.virtual_memory().total, *_slurm_limits(), *_control_group_limits(root), 2**63)


def _slurm_limits() -> Iterator[int]:
    names = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    node, each, cpus = (int(os.environ.get(name) or 0) for name in names)
    return (megabytes * 2**20 for megabytes in (node, each * cpus) if megabytes)  # 0 means all that the node has


def _control_group_limits(root: Path) -> Iterator[int]:
    """A limit may stand on this process's group or on any above it, in either version of the hierarchy."""
    membership = root / "proc/self/cgroup"
    places = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in places:
            mount, name = places[controller]
            own = Path(group.lstrip("/"))
            for file in (root / mount / folder / name for folder in (own, *own.parents)):
                if file.exists() and (text := file.read_text().strip()).isdigit():
                    yield int(text)
