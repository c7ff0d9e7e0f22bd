import json

import jsonschema
import pytest

from runner.errors import InputError
from runner.results import files
from runner.results.reader import open_stored
from tests.results import samples
from tests.results.schemas import TYPES, from_types, schema


def read(path):
    with open_stored(path) as stored:
        return stored


@pytest.mark.parametrize("kind", TYPES)
def test_each_published_schema_is_valid_and_is_that_of_the_types(kind):
    assert schema(kind) == from_types(kind), "Write it again with `python -m tests.results.schemas`."
    jsonschema.Draft202012Validator.check_schema(schema(kind))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated or is not JSON"),
        (lambda text: "", "truncated or is not JSON"),
        (lambda text: "[" * 100_000, "truncated or is not JSON"),
        (lambda text: "[]", "no format number"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "in format 2, .* up to 1. Upgrade"),
        (lambda text: text.replace('"median": 0.25', '"median": "fast"'), r"got `str`.*cases\[0\].seconds.median"),
        (lambda text: text.replace('"median": 0.25', '"median": -1'), ">= 0.*median"),
        (lambda text: text.replace('"cases"', '"caves"'), "missing required field `cases`"),
        (lambda text: text.replace('"mfu": null', '"mfu": 1.5'), "<= 1.*mfu"),
        (lambda text: text.replace('"cases": [', '"cases": [null, '), r"got `null`.*cases\[0\]"),
        (lambda text: text.replace('"value": 80000000000.0', '"value": 0'), "damaged: A preset's figure"),
    ],
)
def test_a_bad_result_gets_a_clear_message(tmp_path, damage, message):
    file = samples.write_run(tmp_path / "run", samples.case(seconds=samples.timing(0.25))) / "result.json"
    file.write_text(damage(file.read_text()))
    with pytest.raises(InputError, match=message) as error:
        read(file.parent)
    assert str(file) in str(error.value)


def test_a_run_opens_by_its_folder_its_file_or_a_renamed_copy(tmp_path):
    run = samples.write_run(tmp_path / "run", samples.case("mine"), added_later={"by": "a newer version"})
    (tmp_path / "baseline.json").write_bytes(b"\xef\xbb\xbf" + (run / "result.json").read_bytes())
    for path in (run, run / "result.json", tmp_path / "baseline.json"):
        stored = read(path)
        assert not stored.is_sweep
        assert stored.runs[0].result["cases"][0]["name"] == "mine"


def test_what_is_no_run_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    for name, message in (("absent", "does not exist"), ("", "holds no result.json"), ("notes.txt", "not an archive")):
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)


def test_a_huge_file_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_BYTES_READ", 100)
    with pytest.raises(InputError, match="the most that is read from one file is 100"):
        read(samples.write_run(tmp_path / "run", samples.case()))


def test_a_sweep_killed_before_its_summary_still_has_its_axes(tmp_path):
    sweep = samples.write_sweep(tmp_path / "sweep", {"dtype": ["bf16", "fp16"]}, lambda _: [samples.case()])
    (sweep / "summary.json").unlink()
    assert [run.label for run in read(sweep).runs] == ["dtype=bf16", "dtype=fp16"]


def test_a_point_that_never_ran_is_listed(tmp_path):
    sweep = samples.write_sweep(tmp_path / "sweep", {"dtype": ["bf16", "fp8"]}, lambda _: [samples.case()])
    (sweep / "1/result.json").unlink()
    assert [point.swept for point in read(sweep).points_without_result] == [{"dtype": "fp8"}]


def test_loose_runs_are_told_apart_by_their_overrides(tmp_path):
    for name, batch in (("x", 1), ("y", 2)):
        overrides = ["dtype=bf16", f"+workload.batch={batch}", f"hydra.run.dir={name}"]
        samples.write_run(tmp_path / name, samples.case(), overrides=overrides)
    assert [run.swept for run in read(tmp_path).runs] == [{"workload.batch": "1"}, {"workload.batch": "2"}]


def test_a_stored_name_never_reaches_outside_the_folder(tmp_path):
    run = samples.write_run(tmp_path / "run", samples.case())
    (tmp_path / "private.json").write_text(json.dumps("private"))
    (run / "link").symlink_to(tmp_path / "private.json")
    stored = read(run).runs[0]
    assert stored.has("result.json")
    assert not any(map(stored.has, ["../private.json", str(tmp_path / "private.json"), "link", "a\0b", "a" * 300]))
