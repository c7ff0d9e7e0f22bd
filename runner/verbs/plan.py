"""Search layout, micro-batch, accumulation and checkpointing for a number of chips. It needs no accelerator."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from runner import units
from runner.config.composer import Composer
from runner.config.experiments import experiment_text
from runner.errors import InputError, RunError, describe, require_range
from runner.garbage import collections_paused
from runner.layout import SIZES
from runner.pipeline import Run, UndoLog
from runner.pipeline.plan import Plan
from runner.report.blocks import Notes, Table, number, table_of, text
from runner.report.terminal import print_blocks
from runner.results.presets import Preset
from runner.results.records import INFERENCE_STEPS
from runner.results.store import write_json, write_text
from runner.scratch import scratch_folder
from runner.stages.predict import PredictStage, transform_of
from runner.stages.workload.base import Workload
from runner.verbs import users_path
from runner.workloads.recipe import Recipe
from runner.workloads.training import SELECTIVE, Training

if TYPE_CHECKING:
    from runner.predict.planning import Option

EXPERIMENT = Path("experiment", "planned.yaml")
MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
MOST_GLOBAL_BATCH = 2**22
SECONDS_A_DAY = 86_400


def _amount(typed: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d{1,2})?)([kmbgt]?)", re.sub(r"[,_\s]", "", typed.lower()))
    if not found or not float(found[1]):
        raise ArgumentTypeError(f"{typed!r} is not a number of tokens. Write it as 300B, 15T or 2e12.")
    return float(found[1]) * MULTIPLES[found[2]]


def _parser() -> ArgumentParser:
    epilog = "For example: python -m runner plan workload=llama_70b soc=910b2 predict.chips=64 --global-batch 1024"
    parser = ArgumentParser(prog="python -m runner plan", description=__doc__, epilog=epilog, allow_abbrev=False)
    add = parser.add_argument
    add(
        "settings",
        nargs="*",
        metavar="KEY=VALUE",
        help="as for a run. A parallel size or checkpointing that you set is fixed",
    )
    add(
        "--global-batch",
        type=int,
        metavar="N",
        help="sequences in a step, over all chips (chips x batch x accumulation)",
    )
    add("--tokens", type=_amount, default=1e12, metavar="N", help="training tokens, for the column of days (1T)")
    add("--top", type=int, default=5, metavar="N", help="how many to list (%(default)s)")
    add("-o", "--output", type=users_path, help="a new folder for plan.json and the experiment")
    add("--config-dir", help="a folder of your own YAML")
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    require_range("--global-batch", options.global_batch, 1, MOST_GLOBAL_BATCH)
    require_range("--top", options.top, 1, 100)
    composer = Composer(options.config_dir)
    axes = composer.axes(options.settings)
    if swept := [axis.key for axis in axes if len(axis.values) > 1]:
        raise InputError(f"{swept[0]} has several values, but plan takes only one.")
    config = composer.compose([axis.override() for axis in axes])
    plan = composer.plan(config, axes)
    stage, workload, preset = plan.stages.get("predict"), plan.stages["workload"], plan.settings.soc
    if not (isinstance(workload, Workload) and isinstance(workload, Training)):
        raise InputError("plan needs a model: a workload of transformers, or workload=callable.")
    if workload.step in INFERENCE_STEPS:
        raise InputError(
            f"plan works on a train, backward or forward step. For a {workload.step} step, use the predict stage."
        )
    if not (isinstance(stage, PredictStage) and preset and (stage.chips or stage.job.layout.ranks > 1)):
        raise InputError(
            "plan needs a chip and a number of chips, as in soc=910b2 predict.chips=64. The pipeline must have predict."
        )
    plan.settings.require_dtype_on(preset)
    typed = {axis.key for axis in axes}
    named = Path(config.hydra.run.dir) if "hydra.run.dir" in typed else None
    folder = options.output or named or Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_plan")
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty, and nothing is overwritten. Give a new folder with --output.")
    chips = stage.job.layout.ranks
    options.global_batch = options.global_batch or chips * getattr(workload, "batch", 1) * workload.accumulation
    try:
        found, enough = _search(plan, stage, preset, options, typed)
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"The workload cannot be traced on meta. {describe(error)}") from error
    subject = f"{chips:,} x {preset.name} with a global batch of {options.global_batch:,}"
    if not found:
        Console().print(_why_nothing(subject, chips, enough), markup=False, highlight=False, soft_wrap=True)
        return 1
    (folder / EXPERIMENT).parent.mkdir(parents=True, exist_ok=True)
    write_json(folder / "plan.json", [_as_row(each, options.tokens) for each in found])
    write_text(folder / EXPERIMENT, _experiment(plan, found[0], subject))
    print_blocks([_table(found, subject, options.tokens), _notes(found[0], folder)], Console())
    return 0


def _search(
    plan: Plan, stage: PredictStage, preset: Preset, options: Namespace, typed: set[str]
) -> tuple[list["Option"], int | None]:
    """The best that fit or, with none, how many chips would do."""
    workload: Any = plan.stages["workload"]
    with collections_paused():
        workload.warm_up()
        from runner.devices.cpu import Cpu
        from runner.pipeline.settings import Distributed
        from runner.predict.planning import Planner
        from runner.predict.step import Predictor, count_step
    settings, predictors, chips = replace(plan.settings, distributed=Distributed()), {}, stage.job.layout.ranks
    trains = workload.step != "forward"
    is_fixed = "workload.checkpointing" in typed or not trains
    sizes = (*SIZES, "pipeline")
    fixed = [name for name in sizes if f"distributed.{name}" in typed or getattr(stage.job.layout, name) > 1]
    with scratch_folder() as scratch, UndoLog() as undo:
        recipes: list[Recipe] = []
        for checkpointing in [workload.checkpointing] if is_fixed else (False, SELECTIVE, True):
            run = Run(settings, Cpu(), scratch, undo)
            try:
                replace(workload, on_cpu="full", checkpointing=checkpointing).run(run, scratch)
                predictor = Predictor(run.cases[0].recipe, preset, transform_of(run.cases[0]))
                if checkpointing and not hasattr(workload, "batch"):
                    run.cases[0].recipe.build("meta", undo)
            except InputError:
                if not recipes:
                    raise
                continue  # The model has no blocks to recompute.
            predictors[checkpointing] = predictor
            recipes.append(run.cases[0].recipe)
            tokens = run.cases[0].record.tokens
        work = recipes[0].describe()
        planner = Planner(predictors, preset, stage.job, fixed, work.get("seq"), "batch" in work, trains)
        if not (found := planner.best(chips, options.global_batch, options.top)):
            return [], planner.fewest_chips(chips, options.global_batch) if planner.has_tried else chips
        counted = replace(count_step(recipes[0]), tokens=tokens)
        for option in found:
            predictors[option.checkpointing].rate(option.prediction, option.job, counted)
    return found, None


def _why_nothing(subject: str, chips: int, enough: int | None) -> str:
    if enough == chips:
        return f"No layout of this model divides {subject}. Try a --global-batch that is a multiple of {chips:,}."
    more = f"It would fit on {enough:,} chips: predict.chips={enough}." if enough else "No number of chips is enough."
    return f"PREDICTED, not measured: nothing fits on {subject}. {more} A shorter workload.seq needs less memory."


def _settings_of(option: "Option") -> dict[str, dict[str, Any]]:
    job = option.job
    sizes = {name: getattr(job.layout, name) for name in (*SIZES, "pipeline")}
    batch = {"batch": job.batch} if job.batch else {}
    return {
        "workload": {**batch, "accumulation": job.accumulation, "checkpointing": option.checkpointing},
        "distributed": {"strategy": "fsdp2" if job.layout.ranks > 1 else "none", "ranks": 1, **sizes},
        "predict": {
            "chips": job.layout.ranks,
            "compiled": job.compiled,
            "fused": job.fused,
            "virtual_stages": job.virtual_stages,
        },
    }


def _days(option: "Option", tokens: float) -> float | None:
    return tokens / option.prediction.tokens * option.seconds / SECONDS_A_DAY if option.prediction.tokens else None


def _as_row(option: "Option", tokens: float) -> dict[str, Any]:
    overrides = [
        f"{section}.{key}={units.as_typed(value)}"
        for section, values in _settings_of(option).items()
        for key, value in values.items()
    ]
    return {"overrides": overrides, "days": _days(option, tokens), "prediction": option.prediction}


def _experiment(plan: Plan, best: "Option", subject: str) -> str:
    config = plan.secrets.masked(plan.config)
    config |= {section: config[section] | values for section, values in _settings_of(best).items()}
    config["pipeline"] = ["workload", "flops", "predict"]
    comments = [f"Predicted, not measured: the fastest layout that fits on {subject}."]
    if best.job.layout.pipeline == 1:
        comments.append(f"To measure it, start it under torchrun with 'pipeline=[{','.join(plan.stages)}]'.")
    return experiment_text(config, plan.secrets.keys_masked(plan.config), comments)


def _table(found: list["Option"], subject: str, tokens: float) -> Table:
    budget = f"{tokens / 1e12:,g}T" if tokens >= 1e12 else f"{tokens / 1e9:g}B"

    def row(option: "Option") -> dict[str, Any]:
        layout, prediction = option.job.layout, option.prediction
        sizes = {name: getattr(layout, name) for name in ("pipeline", "replicas")}
        sizes["shards"] = layout.state_shards // layout.sequence_parts
        sizes |= {name: getattr(layout, name) for name in ("context", "tensor", "expert")}
        return {
            "layout": text(" ".join(f"{name}={size}" for name, size in sizes.items() if size > 1) or "one chip"),
            "batch": number(option.job.batch, units.count),
            "accumulation": number(option.job.accumulation, units.count),
            "checkpointing": text(units.as_typed(option.checkpointing)),
            "step": number(option.seconds, units.seconds, "bound", "~"),
            "tokens/s": number(prediction.tokens_per_second, units.count, "bound", "~"),
            "MFU": number(prediction.mfu, units.percent, "bound", "~"),
            "memory": number(prediction.peak_memory, units.size, "bound", "~"),
            f"days for {budget} tokens": number(_days(option, tokens), units.digits, "bound", "~"),
        }

    return table_of(f"PREDICTED on {subject}, not measured", list(map(row, found)))


def _notes(best: "Option", folder: Path) -> Notes:
    prediction = best.prediction
    code = ("compiled" if prediction.compiled else "eager") + " and fused" * prediction.fused
    span = " to ".join(units.seconds(each or 0) for each in (prediction.low, prediction.high))
    lines = [text(f"The code is {code}. The first row's step takes {span} (90% interval). {prediction.basis}", "muted")]
    lines += [text(note, "warning") for note in prediction.notes]
    if best.job.layout.pipeline > 1:
        lines.append(
            text(
                "mfu-runner predicts pipeline parallelism, but cannot run it. distributed.pipeline=1 plans without it.",
                "warning",
            )
        )
    lines.append(
        text(f"For details of the first row: python -m runner --config-dir {folder} +experiment={EXPERIMENT.stem}")
    )
    return Notes(lines)
