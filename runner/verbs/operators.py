"""`python -m runner operators`: list a suite without running it, or export a model's operator shapes."""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from runner.config.composer import Composer
from runner.config.plan import make_plan
from runner.errors import InputError, RunError
from runner.results.outputs import require_no_measurement, write_output
from runner.scratch import scratch_folder
from runner.stages.workload.operators import OperatorWorkload, Selected, as_yaml
from runner.verbs import users_path

EXPORT_STAGE = "runner.stages.workload.operators.export.ShapeExport"
WIDTH_OF_A_PIPE = 160


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="python -m runner operators", description="List operators without running them.")
    parser.add_argument(
        "words", nargs="*", metavar="NAME|KEY=VALUE", help="operators or families, and settings as for a run"
    )
    parser.add_argument("--format", choices=("table", "yaml"), default="table", help="the YAML is also a shape file")
    parser.add_argument(
        "--export", type=users_path, metavar="FILE", help="write the shapes of the model in workload=..."
    )
    parser.add_argument("--config-dir", type=Path, help="a folder of your own YAML")
    options = parser.parse_intermixed_args(argv)
    overrides = [word for word in options.words if "=" in word]
    names = [word for word in options.words if "=" not in word]
    if options.export:
        if names:
            raise InputError(f"--export takes a model, not operators. Write it as workload={names[0]}.")
        export(options.export, overrides, options.config_dir)
        return 0
    selection = select(names, overrides, options.config_dir)
    if options.format == "yaml":
        print(as_yaml({selected.operator.name: selected.listing() for selected in selection}), end="")
    else:
        print_table(selection)
    return 0


def select(names: list[str], overrides: list[str], config_dir: Path | None) -> list[Selected]:
    composer = Composer(config_dir)
    is_chosen = any(word.startswith(("workload=", "+experiment=")) for word in overrides)
    axes = composer.axes(overrides if is_chosen else ["workload=operators", *overrides])
    config = composer.settings_of(composer.compose([axis.override() for axis in axes]))
    if names:
        config["workload"]["ops"] = names
    plan = make_plan(config, [])
    workload, dtype = plan.stages["workload"], plan.settings.dtype
    if not isinstance(workload, OperatorWorkload):
        raise InputError("That workload is a model. Add --export FILE to get the shapes of its operators.")
    return workload.selection([dtype.name] if dtype.explicit else [], large_too=plan.settings.device != "cpu")


def print_table(selection: list[Selected]) -> None:
    table = Table("operator", "family", "dtypes", "a shape is", "shapes", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].no_wrap = True
    for selected in selection:
        entry = selected.listing()
        shapes = " ".join(json.dumps(shape, separators=(",", ":")) for shape in selected.shapes)
        cells = (selected.operator.name, entry["family"], " ".join(selected.dtypes), selected.shape_desc, shapes)
        table.add_row(*map(Text, cells))
    console = Console(width=None if sys.stdout.isatty() else WIDTH_OF_A_PIPE, highlight=False)
    console.print(table)
    console.print(f"Operators: {len(selection):,}. A CPU leaves out the largest default shapes: see device=cpu.")


def export(file: Path, overrides: list[str], config_dir: Path | None) -> None:
    from runner import api

    if not any(word.startswith(("workload=", "+experiment=")) for word in overrides):
        raise InputError("--export needs a model, such as workload=llama_1b.")
    require_no_measurement(file)
    with scratch_folder() as folder:
        stages = ["pipeline=[workload,custom_ops,shapes]", f"+shapes._target_={EXPORT_STAGE}"]
        result = api.run([*overrides, *stages], folder, config_dir)
        if error := result["error"]:
            raise (InputError if error.get("bad_input") else RunError)(error["message"])
        stage = result["stages"][-1]
        write_output(file, Path(folder, stage["folder"], stage["facts"]["file"]).read_text("utf-8"))
    print(f"{file}: {stage['facts']['shapes']:,} shapes of {stage['facts']['operators']:,} operators")
