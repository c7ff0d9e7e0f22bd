# The shape of DiT-XL/2 on 256 x 256 images: 256 tokens each.
defaults: [callable]
target: runner.workloads.diffusion:dit
step: train
arguments:
  batch: 32
  size: 32
  layers: 28
  width: 1152
  heads: 16
