import csv
import io
import json

import pytest
from markdown_it import MarkdownIt

from runner.__main__ import main
from tests.results.samples import (
    attributed_case,
    case,
    compiled,
    count,
    five,
    operator,
    profiled_case,
    timing,
    write_run,
    write_sweep,
)


@pytest.fixture
def compare(capsys):
    def run(*arguments, status=0):
        assert main(["compare", *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def as_json(compare):
    return lambda *arguments, **options: json.loads(compare(*arguments, "--json", **options))


@pytest.fixture
def stored(tmp_path):
    return lambda *cases, **fields: write_run(tmp_path / f"run{len(list(tmp_path.iterdir()))}", *cases, **fields)


def outcomes(document):
    return {f"{p['point']} {p['case']}".strip(): (round(p["ratio"], 3), p["verdict"]) for p in document["pairs"]}


def test_cases_pair_by_what_they_are(stored, as_json):
    a = stored(*(operator(op, size, five(size)) for op, size in (("mm", 1), ("mm", 2), ("add", 4), ("cat", 4))))
    b = stored(
        *(
            operator(op, size, five(time))
            for op, size, time in (("add", 4, 2), ("mm", 2, 3), ("mm", 1, 1), ("sum", 4, 4))
        )
    )
    document = as_json(a, b)
    assert outcomes(document) == {"mm bf16 1": (1, "same"), "mm bf16 2": (1.5, "slower"), "add bf16 4": (0.5, "faster")}
    assert [(e["side"], e["case"]) for e in document["unpaired"]] == [(str(a), "cat bf16 4"), (str(b), "sum bf16 4")]


def test_two_lone_operators_that_differ_are_not_paired(stored, as_json):
    assert as_json(stored(operator("mm", 1, five(1))), stored(operator("add", 1, five(1))))["pairs"] == []


def test_dtypes_pair_only_where_there_is_no_doubt(stored, as_json):
    bf16, fp16, fp32 = (operator("mm", 1, five(1), dtype) for dtype in ("bf16", "fp16", "fp32"))
    assert as_json(stored(bf16), stored(fp16))["pairs"][0]["notes"] == ["different work: dtype bf16 -> fp16"]
    assert list(outcomes(as_json(stored(bf16, fp32), stored(bf16, fp16)))) == ["mm bf16 1"]


def test_different_work_is_said(stored, compare):
    a = stored(case("small", five(1), flops=count()))
    b = stored(case("large", five(2), work={"batch": 8}, flops=count(model=2 * 10**14)))
    said = "different work: model small -> large, batch 4 -> 8, model FLOPs 100,000,000,000,000 -> 200,000,000,000,000"
    assert said in compare(a, b)


def test_different_modes_get_no_verdict(stored, as_json):
    document = as_json(*(stored(case(seconds=timing(t, t, t, mode=m))) for t, m in ((1, "kernel"), (3, "operator"))))
    assert outcomes(document) == {"model": (3, "inconclusive")}
    assert "different modes: kernel -> operator" in document["pairs"][0]["notes"][0]
    assert "same benchmark.mode" in document["advice"]


def test_a_stand_in_and_a_bound_never_meet_a_measurement(stored, as_json):
    on_cpu = stored(case(seconds=five(1), role="stand_in"), case(role="bound_only", flops=count()), kind="cpu")
    assert as_json(on_cpu, stored(case(seconds=five(9))))["pairs"] == []
    with_itself = as_json(on_cpu, on_cpu)
    assert with_itself["pairs"][0]["notes"] == ["a stand-in on both sides, not the full-size model"]
    assert {entry["reason"] for entry in with_itself["unpaired"]} == {"a bound, not a measurement"}


def test_one_process_a_side_says_how_to_settle_it(stored, compare):
    output = compare(stored(case(seconds=timing(1))), stored(case(seconds=timing(1.1))), "--fail-on-regression")
    assert "inconclusive" in output
    assert "repeats=5" in output


def test_a_stray_process_is_left_out_and_named(stored, as_json):
    a, b = stored(case(seconds=five(1))), stored(case(seconds=timing(1.1, 1.11, 2.2, 1.09, 1.1)))
    (pair,) = as_json(a, b)["pairs"]
    assert (round(pair["ratio"], 3), pair["verdict"], pair["b_processes"]) == (1.1, "slower", 4)
    assert pair["notes"] == [f"1 stray process left out on {b}: 2.00x the rest"]


def test_every_later_side_meets_the_first(stored, as_json):
    a, b, c = (stored(case(seconds=five(seconds))) for seconds in (2, 1, 4))
    pairs = as_json(a, b, c)["pairs"]
    assert [(pair["b"], round(pair["ratio"], 3)) for pair in pairs] == [(str(b), 0.5), (str(c), 2)]
    assert pairs[0]["high"] > as_json(a, b)["pairs"][0]["high"]


def batches(factor=1.0):
    return lambda dtype, batch: [case(seconds=five(batch * (factor if dtype == "fp16" else 1)), work={"batch": batch})]


def test_sweeps_pair_by_value_not_by_job_number(tmp_path, as_json):
    a = write_sweep(tmp_path / "a", {"dtype": ["bf16", "fp16"], "batch": [1, 2]}, batches())
    b = write_sweep(tmp_path / "b", {"batch": [4, 2], "dtype": ["fp16", "bf16"]}, lambda n, d: batches(1.5)(d, n))
    document = as_json(a, b)
    assert outcomes(document) == {"batch=2 dtype=bf16 model": (1, "same"), "batch=2 dtype=fp16 model": (1.5, "slower")}
    lone = ["dtype=bf16 batch=1", "dtype=fp16 batch=1", "batch=4 dtype=fp16", "batch=4 dtype=bf16"]
    assert [entry["point"] for entry in document["unpaired"]] == lone


def test_a_run_finds_its_point_in_a_sweep_by_the_resolved_config(tmp_path, stored, as_json):
    sweep = write_sweep(tmp_path / "sweep", {"dtype": ["bf16", "fp16"], "batch": [1, 2]}, batches(1.5))
    run = stored(case(seconds=five(6)), overrides=["dtype=float16"], config={"dtype": {"name": "fp16"}, "batch": 2})
    assert outcomes(as_json(sweep, run)) == {"dtype=fp16 batch=2 model": (2, "slower")}


def test_along_an_axis(tmp_path, as_json, compare):
    sweep = write_sweep(tmp_path / "sweep", {"dtype": ["bf16", "fp16"], "batch": [1, 2]}, batches(1.25))
    document = as_json(sweep, "--axis", "dtype")
    assert outcomes(document) == {"batch=1 model": (1.25, "slower"), "batch=2 model": (1.25, "slower")}
    assert document["differences"] == [
        {"key": "config.dtype", "a": "bf16", "b": "fp16", "side": "dtype=fp16", "runs": 2}
    ]
    assert outcomes(as_json(sweep, "--axis", "dtype=fp16,bf16"))["batch=1 model"] == (0.8, "faster")
    assert "Did you mean 'dtype'" in compare(sweep, "--axis", "dtpe", status=2)
    assert "Choose from: bf16, fp16" in compare(sweep, "--axis", "dtype=bf16,fp8", status=2)
    assert "needs a sweep" in compare(sweep / "0", "--axis", "dtype", status=2)
    assert "two or more" in compare(sweep, status=2)


def test_fail_on_regression(stored, compare):
    fast, slow = stored(case(seconds=five(1))), stored(case(seconds=five(1.1)))
    failed = stored(case(status="failed", reason="out of memory"), status="failed")
    crashed = stored(status="crashed", error={"stage": "workload", "message": "SIGSEGV"})
    compare(fast, slow)
    compare(slow, fast, "--fail-on-regression")
    compare(fast, slow, "--fail-on-regression", status=1)
    compare(fast, slow, "--fail-on-regression", "--least-effect", 0.2)
    assert "out of memory" in compare(fast, failed, "--fail-on-regression", status=1)
    assert "SIGSEGV" in compare(fast, crashed, "--fail-on-regression", status=1)
    assert "checked nothing" in compare(crashed, fast, "--fail-on-regression", status=2)


CODE = """# kernel path: /cache/ab/{digest}.py
triton_poi_fused_{kernel}_0 = async_compile.triton('k', '''backend_hash: {digest}''')
def call(args):
    extern_kernels.mm(a, b)
"""


def test_it_says_why(stored, as_json, compare):
    breaks = [{"reason": "print", "where": "model.py:88", "count": 12}]
    before = profiled_case(compile=compiled())
    after = profiled_case(
        attention=0.16, other=0.04, compile=compiled(breaks=breaks, cache_hits=0), cpu_fallbacks=["sort"]
    )
    a = stored(before, code=CODE.format(digest="a" * 52, kernel="add"))
    b = stored(after, code=CODE.format(digest="b" * 52, kernel="mul"), config={"seed": 1}, versions={"torch": "2.11.0"})
    document = as_json(a, b)
    setup = [(entry["key"], entry["a"], entry["b"]) for entry in document["differences"]]
    assert setup == [("config.seed", 0, 1), ("versions.torch", "2.13.0", "2.11.0")]
    why = document["pairs"][0]["why"]
    assert {entry["key"]: entry["b"] for entry in why["facts"]} == {
        "compile.breaks": 12,
        "compile.breaks at model.py:88": 12,
        "compile.cache_hits": 0,
        "cpu_fallbacks": ["sort"],
    }
    assert [(e["name"], round(e["change"], 6)) for e in why["kernels"]] == [
        ("flash", 0.08),
        ("add_kernel", -0.01),
        ("gemm", 0),
    ]
    assert why["operators"][0]["name"] == "aten.sdpa"
    assert why["code"]["kernels_only_in_b"] == ["triton_poi_fused_mul"]
    output = compare(a, b)
    assert all(words in output for words in ("+80.0 ms", "model.py:88", "versions.torch", "+triton_poi_fused_mul_0"))


def test_a_hash_is_short_for_people_and_whole_in_json(stored, as_json, compare):
    a, b = (stored(case(), sources={"train.py": digit * 64}) for digit in "ab")
    assert ["sources.train.py", "a" * 12, "b" * 12] in map(str.split, compare(a, b).splitlines())
    assert as_json(a, b)["differences"][0]["b"] == "b" * 64


def test_it_names_the_module_that_got_slower(stored, as_json, compare):
    before, after = attributed_case(), attributed_case(other=0.1)
    after["profile"]["modules"]["(optimizer)"]["seconds"] += 0.05
    a, b = stored(before), stored(after)
    first = as_json(a, b)["pairs"][0]["why"]["modules"][0]
    assert first == pytest.approx({"name": "(optimizer)", "a": 0.075, "b": 0.125, "change": 0.05})
    assert "The largest change is in (optimizer): +50.0 ms a step." in compare(a, b, "--html")


def test_a_point_of_a_sweep_is_explained_too(tmp_path, as_json):
    sweep = write_sweep(tmp_path / "sweep", {"other": [0.05, 0.15]}, lambda other: [profiled_case(other=other)])
    first = as_json(sweep, "--axis", "other")["pairs"][0]["why"]["kernels"][0]
    assert first == pytest.approx({"name": "add_kernel", "a": 0.05, "b": 0.15, "change": 0.1})


def test_cache_paths_and_hashes_are_no_change_in_code(stored, compare):
    a, b = (stored(profiled_case(), code=CODE.format(digest=letter * 52, kernel="add")) for letter in "ab")
    assert "The generated code is the same." in compare(a, b)


@pytest.mark.parametrize("name", ["=SUM(A1)", "+1+1", "-2+3", "@cmd", "\t=1", " =1"])
def test_a_formula_stays_text_in_csv(stored, compare, name):
    output = compare(stored(case(name, five(2))), stored(case(name, five(1))), "--csv")
    (row,) = csv.DictReader(io.StringIO(output))
    assert (row["case"], float(row["ratio"]), row["verdict"]) == (f"'{name}", pytest.approx(0.5), "faster")


def test_markup_stays_text_in_markdown_and_the_terminal(stored, compare):
    name = "<img src=x>|[a](b) *c* _d_ `e` [/bold] &amp;"
    a, b = (stored(case(name, five(1)), config={"note": note}, code=f"```\n{note}") for note in ("\x1b[2J", "b\n\n# c"))
    tokens = MarkdownIt("commonmark").enable("table").parse(compare(a, b, "--markdown"))
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text"}
    assert name in [child.content for child in inline]
    output = compare(a, b)
    assert name in output
    assert "\x1b" not in output


@pytest.mark.parametrize(("suffix", "start"), [("md", "# "), ("csv", "a,b,"), ("json", "{"), ("html", "<!doctype")])
def test_the_suffix_chooses_the_format(stored, compare, tmp_path, suffix, start):
    run = stored(profiled_case())
    compare(run, run, "-o", tmp_path / f"new/out.{suffix}")
    assert (tmp_path / f"new/out.{suffix}").read_text().startswith(start)


def test_a_long_table_keeps_its_regressions(stored, compare):
    a, b = (stored(*(operator("mm", n, five(slow if n == 99 else 1)) for n in range(100))) for slow in (1, 2))
    output = compare(a, b)
    assert "1 slower, 99 same" in output
    assert "mm bf16 99" in output
    assert "40 more rows are left out" in output


def gauged(seconds, compute=1, memory=1):
    return case(seconds={**five(seconds), "gauge": {"compute": compute, "memory": memory}})


def test_a_machine_that_slowed_down_is_no_regression(stored, as_json):
    a, b = stored(gauged(1)), stored(gauged(1.2, memory=1.1))
    document = as_json(a, b, "--fail-on-regression")
    (pair,) = document["pairs"]
    assert (round(pair["ratio"], 3), pair["verdict"]) == (1.2, "inconclusive")
    assert pair["notes"] == ["the machine itself changed: fixed work took memory 1.10x the time"]
    assert "back to back" in document["advice"]
    (trusting,) = as_json(a, b, "--drift", 0)["pairs"]
    assert (trusting["verdict"], trusting["notes"]) == ("slower", [])
    assert (pair["low"], pair["high"]) == pytest.approx((trusting["low"] / 1.1**2, trusting["high"]))


@pytest.mark.parametrize(
    ("b", "verdict"),
    [
        (gauged(1.2, compute=0.9), "slower"),
        (gauged(1.5, compute=1.1), "slower"),
        (gauged(1, compute=0.9), "inconclusive"),
        (gauged(1), "same"),
        (case(seconds=five(1.2)), "slower"),
    ],
)
def test_a_verdict_stands_where_drift_cannot_explain_it(stored, as_json, b, verdict):
    assert as_json(stored(gauged(1)), stored(b))["pairs"][0]["verdict"] == verdict


def test_more_threads_are_no_drift(stored, as_json):
    one, two = ({"kind": "cpu", "name": "Chip One", "threads": threads} for threads in (1, 2))
    document = as_json(stored(gauged(1), device=one), stored(gauged(0.5, 0.5, 0.5), device=two))
    assert document["pairs"][0]["verdict"] == "faster"


def sized(seconds, tokens=None, flops=None, parameters=None, **work):
    counted = flops and count(model=flops, hardware=flops, by_dtype={"bf16": flops}, hardware_by_dtype={"bf16": flops})
    return case(seconds=five(seconds), tokens=tokens, flops=counted, size={"parameters": parameters}, work=work)


T = 10**12


@pytest.mark.parametrize(
    ("a", "b", "judged"),
    [
        (sized(1, 1000), sized(0.6, 500, batch=2), ("tokens/s", 0.5 / 0.6, "slower")),
        (sized(1, 1000), sized(0.5, 500, batch=2), ("tokens/s", 1, "same")),
        (sized(1, 1000, T), sized(1.6, 2000, 3 * T, batch=8), ("tokens/s", 2 / 1.6, "faster")),
        # A script's arguments are not in its work.
        (sized(1, 1000, 2 * T), sized(0.6, 500, T), ("tokens/s", 0.5 / 0.6, "slower")),
        (sized(1, None, 2 * T), sized(0.6, None, T), ("FLOP/s", 0.5 / 0.6, "slower")),
        (sized(1, 1000, 2 * T, 200), sized(0.6, 1000, T, 100), ("FLOP/s", 0.5 / 0.6, "slower")),
        (sized(1, 1000, 3 * T), sized(0.5, 1000, T, step="forward"), ("FLOP/s", 2 / 3, "slower")),
        # The same model and tokens with fewer FLOPs is a gain.
        (sized(1, 1000, 2 * T, 9), sized(0.8, 1000, T, 9, model="rewritten"), ("time", 1.25, "faster")),
        (sized(1, None, T), sized(0.5, None, T, dtype="fp8", arguments={"fused": True}), ("time", 2, "faster")),
        (sized(1), sized(0.5, arguments={"fused": True}), ("time", 2, "faster")),
        (sized(1), sized(0.5, batch=2), ("time", None, "inconclusive")),
        (sized(1, 1000, None, 200), sized(0.5, 1000, None, 100), ("time", None, "inconclusive")),
        (sized(1), sized(2, batch=2), ("time", None, "slower")),
    ],
)
def test_work_that_differs_is_judged_by_throughput(stored, as_json, a, b, judged):
    (pair,) = as_json(stored(a), stored(b))["pairs"]
    assert (pair["judged_by"], pair["throughput_ratio"], pair["verdict"]) == pytest.approx(judged)
    assert pair["ratio"] == pytest.approx(b["seconds"]["median"])
    assert judged[0] == "time" or pair["notes"][0].startswith("different work")
    if judged[1]:
        assert pair["throughput_low"] < judged[1] < pair["throughput_high"]


def test_another_versions_count_is_not_other_work(stored, as_json):
    old = stored(sized(1, None, 2 * T), versions={"mfu-runner": "0.1.0"})
    assert outcomes(as_json(old, stored(sized(1, None, T)))) == {"model": (1, "same")}


@pytest.mark.parametrize(("ours", "verdict"), [([{"op": "mine::op"}], "slower"), ([], "faster")])
def test_partial_counts_compare_where_they_lack_the_same(stored, as_json, ours, verdict):
    a, b = sized(1, None, 2 * T), sized(0.6, None, T)
    a["flops"]["uncounted"], b["flops"]["uncounted"] = ours, [{"op": "mine::op"}]
    assert outcomes(as_json(stored(a), stored(b))) == {"model": (0.6, verdict)}


def test_the_gate_goes_by_the_step_whatever_the_throughput(stored, compare):
    a = stored(sized(1, 1000))
    assert "new baseline" in compare(a, stored(sized(1.6, 2000, batch=8)), "--fail-on-regression", status=1)
    assert "batch 4 -> 2" in compare(a, stored(sized(0.3, 500, batch=2)), "--fail-on-regression", status=1)
    compare(a, stored(sized(1, 2000, batch=8)), "--fail-on-regression")


@pytest.mark.parametrize("form", ["table", "markdown", "html", "json", "csv"])
def test_every_format_shows_what_each_side_reached(stored, compare, form):
    b = stored(profiled_case(attention=0.33, peak_memory=2**35), device={"kind": "cuda", "name": "Chip Two"})
    output = compare(stored(profiled_case()), b, f"--format={form}")
    if form in ("json", "csv"):
        (row,) = json.loads(output)["pairs"] if form == "json" else csv.DictReader(io.StringIO(output))
        figures = [float(row[f"{side}_{name}"]) for name in ("mfu", "tokens_per_second") for side in "ab"]
        assert (figures, row["b_device"]) == (pytest.approx([0.4, 0.2, 4000, 2000]), "Chip Two")
    else:
        assert all(words in output for words in ("40.0%", "20.0%", "4,000", "2,000", "32.0 GiB", "Chip One"))
