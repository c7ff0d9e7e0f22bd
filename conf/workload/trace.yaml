# @package _global_
# What a profiler recorded of a job. Nothing is run, so it needs no accelerator and no other stage.
workload:
  _target_: runner.stages.workload.TraceWorkload
  path: ???
  marker: null
pipeline: [workload]
device:
  kind: cpu
dtype:
  math: fp16  # which every chip has, so that no soc is refused
