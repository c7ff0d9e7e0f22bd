"""`python -m runner trace` and `workload=trace`: chips, ranks, comparing, and files that are no traces."""

import gzip
import json
import re
import zipfile

import pytest
import torch

from runner.__main__ import main
from runner.errors import InputError
from runner.profiles import json_events
from runner.profiles.sources import find_sources
from runner.stages.workload.trace import progress_bar
from runner.traces.job import read_traces
from tests.conftest import Outcome
from tests.profiles.outside import outside
from tests.sample_code import QUICK
from tests.traces.recorded import blocks, read, record
from tests.traces.written import Trace

H100_PEAK, MATMUL = 989.4e12, 2 * 1000**3


def steady(trace, matmul=40, first=1):
    """Two steps of 100 µs. The all-reduce takes what the matmul leaves, but for 10 µs."""
    for number in (0, 1):
        at = 100 * number
        trace.range(f"ProfilerStep#{first + number}", at, at + 100).matmul(at + 1, at + 10, at + 10 + matmul)
        trace.all_reduce(at + 5, at + 10 + matmul, at + 100, 250_000, 2)
    return trace


@pytest.fixture
def measure(run_here):
    return lambda path, *settings: run_here("workload=trace", f"workload.path='{path}'", *settings)


def test_the_verb_writes_a_run_that_compare_takes(run_command, measure, tmp_path, capsys):
    path = steady(Trace()).write(tmp_path / "我的 trace, [1]=$a.json")
    done = run_command("trace", path.name, "hydra.run.dir=out")
    assert done.exit_status == 0, done.output
    assert "MEASURED on NVIDIA H100 80GB HBM3" in done.output
    assert re.search(r"matmuls\W+40.0%.*idle\W+10.0%", done.output, re.DOTALL)
    case = Outcome(tmp_path / "out", 0).case
    assert case["mfu"] == pytest.approx(MATMUL / 100e-6 / H100_PEAK)
    assert sum(case["losses"].values()) == pytest.approx(100e-6 - MATMUL / H100_PEAK)
    assert (case["losses"]["idle"], case["losses"]["communication"]) == pytest.approx((10e-6, 50e-6))
    assert "all_reduce" in (tmp_path / "out/report.html").read_text()
    slower = measure(Trace().range("ProfilerStep#1", 0, 200).matmul(1, 5, 9).write(tmp_path / "slower.json"))
    assert main(["compare", str(tmp_path / "out"), str(slower.folder)]) == 0
    assert re.search("100 µs.*200 µs", capsys.readouterr().out)


def test_soc_names_the_chip_only_where_the_trace_does_not(measure, tmp_path):
    unnamed, named = (steady(Trace(*device)).write(tmp_path / f"{len(device)}.json") for device in ([None], []))
    case = measure(unnamed).case
    assert case["mfu"] is None
    assert "add soc=NAME" in " ".join(case["notes"])
    assert measure(unnamed, "soc=a100").case["mfu"] == pytest.approx(MATMUL / 100e-6 / 312e12)
    case = measure(named, "soc=a100").case
    assert (case["peak_flops"], case["bound"]["soc"]) == (pytest.approx(H100_PEAK), "A100")
    assert measure(unnamed, "soc=310p3").case["mfu"] is None


def test_ranks_give_the_straggler_and_the_bandwidth(measure, tmp_path):
    for rank, matmul in enumerate([40, 80, 40]):
        steady(Trace(rank=rank, ranks=3), matmul).write(tmp_path / "job" / f"host{rank}" / "trace.json")
    done = measure(tmp_path / "job")
    case = done.case
    assert (done.result["device"]["count"], case["flops"]["model"]) == (3, 3 * MATMUL)
    assert case["mfu"] == pytest.approx(MATMUL / 100e-6 / H100_PEAK)
    assert case["straggler"] == {"rank": 1, "seconds": pytest.approx(40e-6)}
    (collective,) = case["profile"]["collectives"]
    seconds = (50e-6 + 10e-6 + 50e-6) / 3
    assert (collective["name"], collective["bytes"]) == ("all_reduce", 1e6)
    assert (collective["exposed_seconds"], collective["bytes_per_second"]) == pytest.approx((seconds, 1e6 / seconds))


def test_the_cycles_of_one_process_join_and_strangers_are_refused(tmp_path):
    for first in (1, 6):
        steady(Trace(), first=first).write(tmp_path / f"host_7.170000000000000000{first}.pt.trace.json")
    assert len(read(tmp_path).steps) == 4
    steady(Trace()).write(tmp_path / "host_7.1700000000000000009.pt.trace.json")
    with pytest.raises(InputError, match="two recordings of one rank"):
        read(tmp_path)
    steady(Trace()).write(tmp_path / "before.json")
    with pytest.raises(InputError, match="records no rank"):
        read(tmp_path)


def test_with_no_shapes_it_gives_times_and_the_settings(measure, tmp_path):
    done = measure(record(blocks("cpu"), tmp_path / "t.json", record_shapes=False))
    case = done.case
    assert (done.exit_status, case["flops"], len(case["steps"])) == (0, None, 2)
    assert case["profile"]["split"]["matmul"] > 0
    assert "record_shapes=True" in " ".join(case["notes"])


def test_a_trace_that_may_lack_its_kernels_says_so(tmp_path):
    for device, is_said in (("a GPU", True), (None, False)):
        found = read(Trace(device).operator("aten::mm", 0, [[8, 8]] * 2).write(tmp_path / "t.json"))
        assert ("ProfilerActivity.CUDA" in " ".join(found.notes)) == is_said


def build(device, dtype):
    return torch.nn.Linear(64, 64, device=device, dtype=dtype), (torch.ones(8, 64, device=device, dtype=dtype),)


def test_the_trace_of_a_run_compares_with_the_run(measure, run_here, tmp_path, capsys):
    run = run_here(
        "pipeline=[workload,flops,benchmark]",
        "workload=callable",
        f"workload.target={__name__}:build",
        *QUICK,
        "benchmark.profile=true",
    )
    model, inputs = build("cpu", torch.bfloat16)
    traced = measure(record(lambda: model(*inputs), tmp_path / "t.json"))
    assert traced.case["flops"]["model"] == run.case["flops"]["model"]
    assert main(["compare", str(run.folder), str(traced.folder)]) == 0
    assert re.search("Verdicts.*aten::addmm", capsys.readouterr().out, re.DOTALL)


def test_the_bar_fills_as_the_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(json_events, "BLOCK", 500)
    monkeypatch.setattr("runner.stages.workload.trace.SECONDS_BETWEEN_BARS", 0)
    bars = []
    read_traces(find_sources(steady(Trace()).write(tmp_path / "t.json")), None, progress_bar(bars.append))
    filled = [bar.count("#") for bar in bars]
    assert filled == sorted(filled)
    assert len(set(filled)) > 3
    assert bars[-1].endswith("#] 100%")


def test_an_upper_bound_is_marked_and_may_not_pass_the_peak(measure, tmp_path, capsys):
    dims = [[1, 1, 4096, 128]] * 3 + [[4096, 4096]]
    for end, name in ((100, "slow"), (6, "fast")):
        trace = Trace().operator("aten::scaled_dot_product_attention", 0, dims, values=[""] * 4)
        trace.kernel("fmha", 0, 5, end).write(tmp_path / f"{name}.json")
    slow, fast = (measure(tmp_path / f"{name}.json") for name in ("slow", "fast"))
    assert slow.case["mfu_is_upper_bound"]
    assert main(["report", str(slow.folder)]) == 0
    assert "≤ 8.7%" in (slow.folder / "report.html").read_text()
    assert (fast.exit_status, fast.case["mfu"]) == (0, None)


def test_gzip_and_a_byte_order_mark_change_nothing(tmp_path):
    path = steady(Trace()).write(tmp_path / "t.json")
    (tmp_path / "packed").write_bytes(gzip.compress(b"\xef\xbb\xbf" + path.read_bytes()))
    assert read(tmp_path / "packed") == read(path)


@pytest.mark.parametrize("size", ["1000.0", '"1000"'])
def test_a_trace_that_another_tool_wrote_again_keeps_its_flops(size, tmp_path):
    text, changes = re.subn(r"\[1000, 1000\]", f"[{size}, {size}]", WHOLE.decode())
    (tmp_path / "T.JSON").write_text(text)
    assert (changes, read(tmp_path).flops.model) == (4, MATMUL)


def test_a_device_id_that_was_written_again_still_names_the_chip(tmp_path):
    path = steady(Trace()).write(tmp_path / "t.json")
    path.write_text(path.read_text().replace('"id": 0', '"id": 0.0'))
    assert read_traces(find_sources(path)).device.name == "NVIDIA H100 80GB HBM3"


WHOLE = json.dumps({"traceEvents": steady(Trace()).events}).encode()
BAD = {
    "is empty": b"",
    "is not a trace": b'{"loss": [1, 2]}',
    "is cut short": WHOLE[:-200],
    r"is cut short\.": gzip.compress(WHOLE)[:-30],
    "is cut short. Copy": WHOLE[:-2],
    "is cut short. Copy it": b"Name,Start Time(us),Duration(us),Wait Time(us)\na,1.0,2.5,0\nb,4.0,1",
    "not valid JSON": WHOLE.replace(b'"dur"', b"dur", 1),
    "not a trace of torch's profiler": b'{"traceEvents": [{"ts": [1]}]}',
    "holds no kernel": b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "GC", "ts": 1, "dur": 1}]}',
    "invalid time": WHOLE.replace(b'"ts": 110', b'"ts": 1e300'),
    "cut short or damaged": b"SQLite format 3\0" + bytes(100),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named(message, tmp_path):
    (tmp_path / "t.json").write_bytes(BAD[message])
    with pytest.raises(InputError, match=f"t.json.*{message}"):
        read(tmp_path / "t.json")


def test_what_the_ends_of_a_file_tell_is_refused_before_a_folder_is_made(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "huge.json").open("wb") as sparse:
        sparse.write(WHOLE)
        sparse.truncate(json_events.MOST_BYTES + 1)
    with zipfile.ZipFile("job.zip", "w") as archive:
        archive.writestr("t.json", WHOLE)
    (tmp_path / "cut.json").write_bytes(WHOLE[:-5])
    faults = {"huge.json": "the limit", "job.zip": "Unpack it", "lost": "does not exist", "cut.json": "is cut short"}
    for name, message in faults.items():
        assert main(["trace", name]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "outputs").exists()


def test_a_real_forward_pass_on_an_h100(measure):
    """Qwen1.5-0.5B without its head: 24 layers, 1,024 wide, 2,816 in the MLP, on 16 x 559 tokens."""
    case = measure(outside("traces/h100_qwen1.5-0.5b_forward.json.gz")).case
    layer = 2 * 16 * 559 * 1024 * (4 * 1024 + 3 * 2816) + 16 * (559 * 560 // 2) * 4 * 1024
    assert case["flops"]["by_dtype"]["bf16"] == 24 * layer
    assert not case["mfu_is_lower_bound"]


def test_two_real_ranks_whose_events_were_sampled(measure, tmp_path):
    for rank in (0, 1):
        (tmp_path / f"{rank}.json.gz").symlink_to(outside(f"traces/train_rank{rank}_of128.json.gz"))
    case = measure(tmp_path, "soc=a100").case
    # The longer of each pair of ProfilerStep ranges in the files.
    assert [step["seconds"] for step in case["steps"]] == pytest.approx([0.607904, 0.630639])
    assert {each["name"] for each in case["profile"]["collectives"]} == {"all_to_all", "all_gather", "all_reduce"}
    assert case["mfu_is_lower_bound"]
    assert all(words in " ".join(case["notes"]) for words in ("Events were removed", "of the job's 128"))
