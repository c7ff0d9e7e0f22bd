defaults:
  - _self_
  - device: auto
  - dtype: default
  - soc: auto
  - inductor: default
  - workload: tiny
  - custom_ops: default
  - flops: default
  - compile: default
  - benchmark: default
  - predict: default
  # Workers write the log themselves, since several runs can be under way at once.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

pipeline: [inductor, workload, custom_ops, flops, compile, benchmark, predict]
seed: 0
repeats: 1
timeout: null

distributed:
  strategy: none
  ranks: 1
  replicas: 1
  context: 1
  tensor: 1
  expert: 1
  pipeline: 1
  one_rank: false

sweep:
  paired: []
  trials: null
  max_latency: null
  in_turn: 8

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}_sweep
  help:
    template: |
      How much of a chip's peak a PyTorch model or operator reaches (MFU).
      `mfu-runner` and `python -m runner` are the same command.

      == Runs ==
        mfu-runner +experiment=mfu_910b                 one run
        mfu-runner -m dtype=bf16,fp16 soc=910b2,h200    a sweep
        mfu-runner --config-dir DIR +experiment=mine    a run from your own YAML

      == Verbs: each has its own --help ==
        mfu-runner measure -- train.py --lr 3e-4        measure your script, unchanged
        mfu-runner trace traces/                        read a profiler's trace
        mfu-runner improve outputs/run                  try the fixes that a run suggests
        mfu-runner plan workload=llama_70b soc=910b2 predict.chips=64
                                                        find the best parallel layout
        mfu-runner compare outputs/before outputs/after tell whether a change helped
        mfu-runner report outputs/run                   write the HTML report
        mfu-runner archive outputs/run                  pack a run or a sweep into one file
        mfu-runner rerun outputs/run repeats=5          run a stored run again
        mfu-runner resume outputs/sweep                 finish a sweep that was stopped
        mfu-runner operators blas                       list operators and their shapes
        mfu-runner doctor                               check the installation and the device
        mfu-runner calibrate                            measure this chip, for predictions
        mfu-runner first_contact                        test an Ascend chip, and pack the results

      == Groups: choose with group=option ==
      $APP_CONFIG_GROUPS
      == Settings: change with key=value ==
      $CONFIG
      --hydra-help lists the flags.
