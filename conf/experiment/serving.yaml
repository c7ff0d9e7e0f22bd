# @package _global_
# Throughput against latency of a decode step. An axis given on the command line replaces the one here.
defaults:
  - override /workload: llama_8b

workload:
  step: decode
  on_cpu: stand_in

sweep:
  max_latency: 0.02

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      workload.seq: 1024,8192
      workload.batch: 1,4,16,64,256
