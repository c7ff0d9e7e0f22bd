"""This process's rank, where torchrun or Slurm's srun started one process for each."""

import os
import re
from dataclasses import dataclass

from runner.pipeline.ranks import Rendezvous
from runner.pipeline.settings import Settings

# Below the range from which Linux gives out ports.
FIRST_PORT, PORTS = 15_000, 15_000
STEPS_A_JOB = 101
BINDS_DEVICES = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURM_GPU_BIND")


@dataclass(frozen=True)
class Launched:
    by: str
    rank: int
    ranks: int
    local_rank: int

    def device_index(self, devices: int) -> int:
        """Slurm may show each task only its own device."""
        is_bound = self.by == "srun" and devices == 1 and any(name in os.environ for name in BINDS_DEVICES)
        return 0 if is_bound else self.local_rank

    def rendezvous(self, repeat: int) -> Rendezvous:
        if self.by == "torchrun":
            return Rendezvous("env://")
        step = int(os.environ["SLURM_JOB_ID"]) * STEPS_A_JOB + int(os.environ["SLURM_STEP_ID"])
        port = int(os.environ.get("MASTER_PORT") or FIRST_PORT + 2 * step % PORTS)
        # Rank 0's worker serves the store, and that of the repeat before may not have ended yet.
        return Rendezvous(f"tcp://{os.environ.get('MASTER_ADDR') or _first_host()}:{port + repeat % 2}")


def launched_rank(settings: Settings) -> Launched | None:
    """The tasks of an srun with no strategy are runs of their own."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return Launched("torchrun", *_numbers("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    # A batch script has SLURM_NTASKS too, though it is one process.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and settings.distributed.needs_peers:
        return Launched("srun", *_numbers("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))
    return None


def _numbers(*names: str) -> list[int]:
    return [int(os.environ[name]) for name in names]


def _first_host() -> str:
    if os.environ["SLURM_STEP_NUM_NODES"] == "1":
        return "127.0.0.1"
    # A list reads as in `gpu[03-05,9],cpu1`. A container may have no scontrol to expand it.
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"]).partition(",")[0]
