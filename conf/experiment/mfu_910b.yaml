# @package _global_
# A Llama training step of 16,384 tokens, which fills a 910B.
defaults:
  - override /workload: llama_1b
  - override /soc: 910b2
  - override /dtype: bf16
  - override /inductor: ascend
  - override /custom_ops: fused

workload:
  step: train
  # With no accelerator, time the stand-in of conf/workload/llama_1b.yaml and predict the full model.
  on_cpu: stand_in

custom_ops:
  # Unfused and eager, this step does not fit even a 64 GiB chip.
  shrink_without_triton: true

compile:
  without_compiler: eager
  # Eager's backward pass of a large embedding is faster than Inductor's.
  embeddings: false
