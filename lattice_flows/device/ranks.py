"""The processes of one job: how they join, which GPUs each takes, and how they end together.

JAX aborts every process once rank 0, which hosts its coordinator, has gone, and a process that waits in a collective
never learns that another has failed. So the ranks leave notes for each other with the coordinator, from outside the
thread that does the work, and none leaves before all know how the job ends.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_NOTES = "lattice_flows/"


class Rendezvous(NamedTuple):
    """How processes find each other. What is left out comes from SLURM's or Open MPI's environment."""

    coordinator: str | None = None
    processes: int | None = None
    rank: int | None = None


class Ranks:
    """This process's link to the others. Until it has joined them, it is alone, and all its notes are its own."""

    def __init__(self) -> None:
        self.rank = 0
        self._client: Any = None
        self._own: dict[str, str] = {}

    def join(self, place: Rendezvous) -> None:
        """Call this before JAX starts."""
        import jax
        from jax._src.distributed import global_state  # JAX has no public way to the coordinator's store

        loopback = place.coordinator is not None and place.coordinator.startswith(("localhost:", "127.0.0.1:"))
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
        # Ranks that share out the tuning wait for each other's parts, and one that finds the program in its node's
        # cache never delivers. A flag of the user's own comes later, and wins.
        os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
        try:
            jax.distributed.initialize(
                *place,
                local_device_ids=own_gpus(os.environ, installed=len(list(Path("/dev").glob("nvidia[0-9]*")))),
                shutdown_timeout_seconds=60,
                coordinator_bind_address=place.coordinator if loopback else None,
                cluster_detection_method="deactivate" if None not in place else None,
            )
        except ValueError as error:
            raise ValueError(f"--distributed needs srun, or --coordinator, --processes and --rank: {error}") from error
        self.rank, self._client = global_state.process_id, global_state.client

    def post(self, name: str, text: str = "yes") -> None:
        if self._client and name not in self._own:
            self._client.key_value_set(_NOTES + name, text, allow_overwrite=True)
        self._own[name] = text

    def notes(self) -> dict[str, str]:
        """Return what any rank has posted."""
        posted = self._client.key_value_dir_get(_NOTES) if self._client else []
        return {name.removeprefix(_NOTES): text for name, text in posted} | self._own

    def leave(self) -> None:
        """Wait until every rank is about to leave, and disconnect."""
        if self._client:
            import jax

            self._client = None
            jax.distributed.shutdown()


def own_gpus(environment: Mapping[str, str], *, installed: int) -> list[int] | None:
    """Return this task's share of the GPUs that it sees, or None if there are none or the user has chosen.

    JAX would take only the one that is numbered as the task.
    """
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    visible = installed if listed is None else len(re.findall(r"[^,]+", listed))
    if not visible or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    if "OMPI_COMM_WORLD_LOCAL_RANK" in environment:
        task, tasks = (int(environment[f"OMPI_COMM_WORLD_LOCAL_{name}"]) for name in ("RANK", "SIZE"))
    else:  # SLURM lists the tasks of its nodes as 4(x2),1
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "1"))
        by_node = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
        task, tasks = int(environment.get("SLURM_LOCALID", 0)), by_node[int(environment.get("SLURM_NODEID", 0))]
    # SLURM may have shown each task its own GPUs alone; the step's count on this node then exceeds what is visible.
    bound = visible < max(tasks, int(environment.get("SLURM_GPUS_ON_NODE", 0)))
    bound |= environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(visible)
    return list(range(visible)) if bound else list(range(task, visible, tasks))[: visible // tasks]
