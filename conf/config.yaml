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
  # Workers write the log themselves, since several runs can be under way at once.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

pipeline: [inductor, workload, custom_ops, flops, compile, benchmark]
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

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}_sweep
  help:
    template: |
      How much of a chip's peak a PyTorch model or operator reaches (MFU).

        python -m runner +experiment=mfu_910b              one run
        python -m runner -m dtype=bf16,fp16 soc=910b2,h200  a sweep
        python -m runner --config-dir DIR +experiment=mine  your own YAML
        python -m runner measure -- train.py ARGS           your own script, unchanged
        python -m runner VERB --help                        trace, improve, compare, report, archive, resume, rerun, operators, doctor, first_contact

      == Groups: choose with group=option ==
      $APP_CONFIG_GROUPS
      == Settings: change with key=value ==
      $CONFIG
      --hydra-help lists the flags.
