"""Run by bench_sweep.py under optimum-benchmark's own packages.

`save CONFIG` writes the model. `START_METHOD DEVICE WARMUP ITERS DTYPE...` benchmarks a forward pass in each dtype.
"""

import importlib
import json
import sys

# What each point would import. A forked one finds them done.
SHARED_IMPORTS = (
    "optimum_benchmark.backends.pytorch.backend",
    "optimum_benchmark.scenarios.inference.scenario",
    "transformers.models.llama.modeling_llama",
)


def save(config):
    """In a process of its own: one that has computed on the CPU cannot fork safely."""
    import transformers

    fields = {key: value for key, value in json.loads(config).items() if not key.startswith("rope")}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**fields)).save_pretrained("model")


def run_points(start_method, device, warmup, iters, *dtypes):
    from optimum_benchmark import Benchmark, BenchmarkConfig, InferenceConfig, ProcessConfig, PyTorchConfig

    for name in SHARED_IMPORTS if start_method == "fork" else ():
        importlib.import_module(name)
    for dtype in dtypes:
        torch_dtype = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[dtype]
        # This task times one forward pass, where text-generation would time generate(). It leaves out the head.
        backend = PyTorchConfig(
            model="model", task="feature-extraction", library="transformers", device=device, torch_dtype=torch_dtype
        )
        shapes = {"batch_size": 2, "sequence_length": 64}
        scenario = InferenceConfig(
            latency=True, warmup_runs=int(warmup), iterations=int(iters), duration=0, input_shapes=shapes
        )
        launcher = ProcessConfig(start_method=start_method)
        report = Benchmark.launch(BenchmarkConfig(name=dtype, backend=backend, scenario=scenario, launcher=launcher))
        assert report.forward.latency.count == int(iters)


if __name__ == "__main__":
    save(sys.argv[2]) if sys.argv[1] == "save" else run_points(*sys.argv[1:])
