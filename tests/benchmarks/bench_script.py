"""What measuring adds to a job. The peer is the same job, unmeasured, and both are timed by the job itself."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from tests.benchmarks.harness import Comparison

TRAINER_STEPS, SETTLED = 40, 14
"""Measuring counts and profiles some of the first steps. That cost is in the whole job's time."""
TURNS, STEPS_A_TURN = 12, 30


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
    command = [sys.executable, *before, "-m", __name__, "train_llama", device]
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


def take_turns(device):
    """For each line of input, it prints the mean of some steps. Each waits for its loss, which hides nothing."""
    import psutil
    import torch

    width, rows = (1024, 8) if device != "cpu" else (64, 2)
    layers = (torch.nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True) for _ in range(4))
    model = torch.nn.Sequential(*layers).to(device, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    batch = torch.randn(rows, width, width, device=device, dtype=torch.bfloat16)

    def seconds(steps):
        began = time.perf_counter()
        for _ in range(steps):
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        return (time.perf_counter() - began) / steps

    seconds(2 * STEPS_A_TURN)
    # The host sets this step's pace, so every job gets the same cores.
    cores = sorted(os.sched_getaffinity(0))[-4:]
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
    print(flush=True)
    for _ in sys.stdin:
        seconds(2)
        print(seconds(STEPS_A_TURN), flush=True)


def of_a_short_step(device, folder, target):
    """Two jobs of each kind take turns, since the host's speed drifts by more than the target."""
    starts = [[], ["workload.profile=true"], ["workload.profile=false"]] * 2
    with ExitStack() as stack:
        jobs = []
        for number, start in enumerate(starts):
            before = ["-m", "runner", "measure", f"hydra.run.dir={folder}/{number}", *start, "--"] if start else []
            command = [sys.executable, *before, "-m", __name__, "take_turns", device]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            jobs.append(stack.enter_context(subprocess.Popen(command, text=True, **pipes)))
        for job in jobs:
            job.stdout.readline()

        def turn(job):
            print(file=job.stdin, flush=True)
            return float(job.stdout.readline())

        steps = [median(each) for each in zip(*(list(map(turn, jobs)) for _ in range(TURNS)), strict=True)]
        for job in jobs:
            job.stdin.close()
    assert json.loads(Path(folder, "1/result.json").read_text())["cases"][0]["profile"]
    bare, ours, unprofiled = (fmean(steps[kind::3]) for kind in range(3))
    yield Comparison("a short step", ours, bare, "bare")
    yield Comparison("  added to it", 100 * (ours / bare - 1), unit="%", target=target(2))
    yield Comparison("  with workload.profile=false", 100 * (unprofiled / bare - 1), unit="%")
    yield Comparison("  between the two bare jobs' steps", 100 * abs(steps[3] / steps[0] - 1), unit="%")


def measure(device):
    with tempfile.TemporaryDirectory() as folder:
        for part in (of_the_trainer, of_a_short_step):
            yield from part(device, folder, lambda target: None if device == "cpu" else target)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
