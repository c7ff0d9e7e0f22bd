"""The built-in configs. Import them as `runner.conf`."""

from pathlib import Path

FOLDER = Path(__file__).parent

# Options whose keys and defaults come from a stage's dataclass, so that they stand once.
SCHEMAS = {
    "inductor/default": "runner.stages.inductor.InductorStage",
    "workload/hf": "runner.stages.workload.HfWorkload",
    "workload/callable": "runner.stages.workload.CallableWorkload",
    "workload/script_settings": "runner.stages.workload.script.ScriptWorkload",
    "workload/operators": "runner.stages.workload.operators.OperatorWorkload",
    "custom_ops/default": "runner.stages.custom_ops.CustomOpsStage",
    "flops/default": "runner.stages.flops.FlopsStage",
    "compile/default": "runner.stages.compile.CompileStage",
    "benchmark/default": "runner.stages.benchmark.BenchmarkStage",
    "predict/default": "runner.stages.predict.PredictStage",
}

GROUPS = ("device", "dtype", "soc", *dict.fromkeys(path.partition("/")[0] for path in SCHEMAS))
