# The shape of Wan 2.1 1.3B on a clip of 17 frames at 480 x 832: 7,800 tokens, and 512 of text.
defaults: [callable]
target: runner.workloads.diffusion:video_dit
step: train
arguments:
  batch: 1
  frames: 5
  rows: 60
  columns: 104
  text_tokens: 512
  text_width: 4096
  layers: 30
  width: 1536
  inner: 8960
  heads: 12
