"""The workload stage: what to measure. Each kind of workload is a dataclass that turns its settings into cases."""

from runner.stages.workload.base import Workload
from runner.stages.workload.callable import CallableWorkload
from runner.stages.workload.hf import HfWorkload
from runner.stages.workload.trace import TraceWorkload

__all__ = ["CallableWorkload", "HfWorkload", "TraceWorkload", "Workload"]
