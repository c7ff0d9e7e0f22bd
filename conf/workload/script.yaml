# @package _global_
# Your own job, unchanged: workload=script 'workload.command=[train.py,--lr,"3e-4"]'
defaults:
  - script_settings@workload

pipeline: [inductor, workload, flops]
