import subprocess
import sys

import pytest
import torch
import yaml

from runner.__main__ import main
from runner.stages.workload.operators import OperatorWorkload


def small_network(device, dtype):
    layers = [
        torch.nn.Conv2d(3, 8, 3, stride=2, padding=1),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Linear(128, 10),
    ]
    return torch.nn.Sequential(*layers).to(device, dtype), (torch.zeros(5, 3, 8, 8, device=device, dtype=dtype),)


def test_the_table_needs_no_torch():
    code = "import sys; from runner.__main__ import main; main(['operators']); assert 'torch' not in sys.modules"
    table = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    (row,) = (line.split() for line in table.splitlines() if line.split()[:1] == ["bmm"])
    assert row[:5] == ["bmm", "blas", "fp16", "fp32", "bf16"] and "[2,64,64,64]" in row


def test_the_yaml_is_a_shape_file(capsys, tmp_path):
    assert main(["operators", "attention", "index", "--format", "yaml", "dtype=fp16"]) == 0
    text = capsys.readouterr().out
    listed = yaml.safe_load(text)
    assert {(entry["family"], *entry["dtypes"]) for entry in listed.values()} == {
        ("attention", "fp16"),
        ("indexing", "fp16"),
    }
    (tmp_path / "shapes.yaml").write_text(text)
    selection = OperatorWorkload(shape_file=str(tmp_path / "shapes.yaml")).selection(large_too=False)
    assert {each.operator.name: len(each.shapes) for each in selection} == {
        name: len(entry["shapes"]) for name, entry in listed.items()
    }


def export(tmp_path, *overrides):
    assert main(["operators", "--export", str(tmp_path / "shapes.yaml"), "device=cpu", *overrides]) == 0
    return {name: entry["shapes"] for name, entry in yaml.safe_load((tmp_path / "shapes.yaml").read_text()).items()}


def test_a_callables_shapes(tmp_path):
    assert export(tmp_path, "workload=callable", f"workload.target={__name__}:small_network") == {
        "conv2d": [[5, 3, 8, 8, 8, 3, 3, 2, 1, 1]],
        "relu": [[5, 8, 4, 4]],
        "addmm": [[1, 5, 10, 128]],
    }


def test_a_llamas_shapes_make_a_suite(tmp_path, make_run):
    sizes = ["workload.batch=2", "workload.seq=16", "workload.config.num_hidden_layers=1", "workload.step=backward"]
    shapes = export(tmp_path, "workload=llama_1b", *sizes)
    widths = [(2048, 2048), (512, 2048), (8192, 2048), (2048, 8192), (128256, 2048)]
    assert shapes["mm"] == [[1, 32, n, k] for n, k in widths]
    assert shapes["embedding"] == [[128256, 2048, 32]] and shapes["cross_entropy"] == [[32, 128256]]
    assert [shape[:4] for shape in shapes["causal_attention"]] == [[2, 32, 16, 64]]
    cases = OperatorWorkload(shape_file=str(tmp_path / "shapes.yaml")).cases(make_run(), tmp_path)
    assert len(cases) == sum(map(len, shapes.values())) and all(case.status != "failed" for case in cases)


@pytest.mark.parametrize("words", [["sofmax"], ["workload=tiny"], ["--export", "shapes.yaml"]])
def test_bad_input(words):
    assert main(["operators", *words]) == 2
