"""What measuring adds to a job. The peer is the same job, unmeasured, and both are timed by the job itself."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, redirect_stderr
from io import StringIO
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from tests.benchmarks.harness import Comparison

TRAINER_STEPS, SETTLED = 40, 14
"""Measuring counts and profiles some of the first steps. That cost is in the whole job's time."""


def train_llama(device):
    """Prints the time at which each step ended. Logging the loss waits for the device."""
    import torch
    import transformers
    import yaml

    preset = yaml.safe_load((Path(__file__).parents[2] / "conf/workload/llama_1b.yaml").read_text())
    preset = preset if device != "cpu" else preset["stand_in"]
    with torch.device(device):
        config = transformers.LlamaConfig(**preset["config"], use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    rows = torch.randint(config.vocab_size, (TRAINER_STEPS * preset["batch"], preset["seq"]))
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_, **__):
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=preset["batch"],
            max_steps=TRAINER_STEPS,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=device == "cpu",
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Clock]).train()
    print(json.dumps(ends[:TRAINER_STEPS]))


def whole_job(device, *before):
    """Seconds from the command's start to its end, those inside the training loop, and those of the median step."""
    began = time.perf_counter()
    command = [sys.executable, *before, "-m", __name__, device]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds, ends = time.perf_counter() - began, json.loads(done.stdout.splitlines()[-1])
    return seconds, ends[-1] - ends[0], median(end - start for start, end in pairwise(ends[SETTLED:]))


def of_the_trainer(device, folder, target):
    subprocess.run([sys.executable, "-c", "from transformers import Trainer, LlamaModel"], capture_output=True)
    measuring = ["-m", "runner", "measure", f"hydra.run.dir={folder}/trainer", "--"]
    before, ours, after = (whole_job(device, *start) for start in ([], measuring, []))
    result = json.loads(Path(folder, "trainer/result.json").read_text())
    assert result["status"] == "ok", result["error"]
    seconds, loop, step = map(fmean, zip(before, after, strict=True))
    yield Comparison("a llama_1b Trainer step", ours[2], step, "bare")
    yield Comparison("  the step that it reports", result["cases"][0]["seconds"]["median"], step, "bare")
    yield Comparison("  added to the step", 100 * (ours[2] / step - 1), unit="%", target=target(0.5))
    yield Comparison("  between the two bare jobs' steps", 100 * abs(after[2] / before[2] - 1), unit="%")
    yield Comparison("the whole job", ours[0], seconds, "bare")
    yield Comparison("  added to it", ours[0] - seconds, target=target(5))
    yield Comparison("  of which inside the training loop", ours[1] - loop)
    yield Comparison("  in steps that are counted or profiled", result["cases"][0]["job"]["parts"]["measuring"])


def of_a_short_step(device, folder, target):
    """In one process and in turns. The profiler may leave a cost behind, so the bare steps come before any profile."""
    import torch

    from runner import api

    width, rows, steps = (1024, 8, 150) if device != "cpu" else (64, 2, 60)
    layers = (torch.nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True) for _ in range(4))
    model = torch.nn.Sequential(*layers).to(device, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    batch = torch.randn(rows, width, width, device=device, dtype=torch.bfloat16)

    def step_seconds(context):
        """Each step waits for its loss, so the device hides none of our time between two steps."""
        ends = []
        with redirect_stderr(StringIO()), context:
            for _ in range(steps):
                loss = model(batch).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                loss.item()
                ends.append(time.perf_counter())
        return median((end - start) / 10 for start, end in pairwise(ends[steps // 3 :: 10]))

    step_seconds(nullcontext())
    turns = [
        (step_seconds(nullcontext()), step_seconds(api.measure(f"{folder}/{turn}", ["workload.profile=false"])))
        for turn in range(5)
    ]
    bare, unprofiled = map(median, zip(*turns, strict=True))
    ours = median(step_seconds(api.measure(f"{folder}/profiled{turn}")) for turn in range(3))
    yield Comparison("a short step", ours, bare, "bare")
    yield Comparison("  added to it", 100 * (ours / bare - 1), unit="%", target=target(2))
    yield Comparison("  with workload.profile=false", 100 * (unprofiled / bare - 1), unit="%")


def measure(device):
    with tempfile.TemporaryDirectory() as folder:
        for part in (of_the_trainer, of_a_short_step):
            yield from part(device, folder, lambda target: None if device == "cpu" else target)


if __name__ == "__main__":
    train_llama(sys.argv[1])
