import pkgutil
import re
import subprocess
import sys
from dataclasses import asdict

import pytest

import runner
from runner import conf, verbs
from runner.__main__ import main
from runner.config.composer import Composer
from runner.config.plan import build_section
from runner.config.source import yaml_files
from runner.errors import InputError
from runner.results.presets import Preset
from runner.targets import load_module
from runner.yaml_files import read_yaml


def plan_of(*overrides, config_dir=None):
    composer = Composer(config_dir)
    axes = composer.axes(overrides)
    return composer.plan(composer.compose([axis.override() for axis in axes]), axes)


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ("benchmark.itres=5", "Did you mean 'benchmark.iters'?"),
        ("+benchmark.itres=5", "Did you mean 'benchmark.iters'?"),
        ("+experimnt=x", "Did you mean 'experiment'?"),
        ("+experiment=mfu_910", "Did you mean 'mfu_910b'?"),
        ("soc=910b22", "Did you mean '910b2'?"),
        ("dtype=bf61", "Did you mean 'bf16'?"),
        ("device=cdua", "Did you mean 'cuda'?"),
        ("workload=lama_1b", "Did you mean 'llama_1b'?"),
        ("workload.step=trian", "Did you mean 'train'?"),
        ("workload.stand_in={bacth:1}", "Did you mean 'workload.stand_in.batch'?"),
        ("pipeline=[workload,flop]", "Did you mean 'flops'?"),
        ("pipeline=[workload,benchmark,compile]", "'benchmark' must come after 'compile'"),
        ("pipeline=[flops,workload]", "'flops' must come after 'workload'"),
        ("pipeline=[flops]", "needs the 'workload' stage"),
        ("pipeline=[workload,workload]", "twice"),
        ("pipeline=workload", "is a list"),
        ("workload.batch=two", "workload.batch: Value 'two'"),
        ("workload.batch=0", "workload.batch must be from 1"),
        ("workload.seq=-4", "workload.seq must be from 1"),
        ("workload.batch=100000000", "workload.batch times workload.seq"),
        ("repeats=0", "repeats must be from 1"),
        ("workload=callable", "workload.target needs a value"),
        ("workload=hf", "needs workload.model"),
        ("dtype=fp8 soc=910b2", "The 910B2 has no fp8"),
        ("dtype=bf16,fp16", "Add -m"),
        ("benchmark.iters\uff1d5", "key=value"),
        ("seed=${nowhere}", "nowhere"),
        ("distributed.ranks=2", "distributed.strategy"),
        ("+mine._target_=nowhere.Stage", "Cannot import nowhere"),
        ("+mine._target_=pathlib.Path", "extends runner.pipeline.Stage"),
        ("+mine.size=1", "needs a `_target_`"),
        ("--config-dir=nowhere", "no folder"),
        ("soc=h100", "Did you mean 'h100_nvl' or 'h100_sxm' or 'h100_pcie'?"),
        ("device=gpu", "Did you mean 'cuda'?"),
        ("operators matmul", "Did you mean 'mm'?"),
        ("batch=4", "Did you mean 'workload.batch'?"),
        ("plan soc=910b2 chips=8", "Did you mean 'predict.chips'?"),
        ("measure steps=5 -- -m json.tool", "Did you mean 'workload.steps'?"),
        ("measure --lr 3 -- -m json.tool", "flags go after `--`"),
        ("workload=Qwen/Qwen2.5-0.5B", "workload=hf workload.model=Qwen/Qwen2.5-0.5B"),
        ("--workload tiny", "key=value, with no dashes"),
        ("train.py --lr 3e-4", "mfu-runner measure -- train.py --lr 3e-4"),
        ("predict soc=910b2", "pipeline=[workload,flops,predict]"),
        ("first-contact --timeout 0", "--timeout must be"),
        ("+mine._target_=folder/stage:Mine", "There is no file folder/stage"),
        ("-m workload.batch=1, 2", "ends with a comma"),
        ("workload.config.sizes=[1,2", "a bracket, a quote or a value is missing"),
        ("conf/experiment/mine.yaml", "+experiment=NAME"),
        ("+experiment=conf/experiment/mine.yaml", "+experiment=NAME"),
        ("--config-dir=. +experiment=mine", "must be in /"),
        ("compare a b -o table.xlsx", "cannot write .xlsx"),
        ("compar a b", "Did you mean 'compare'?"),
        ("seed=" + "[" * 500 + "]" * 500, "nested more than"),
        ("-m seed=range(1000) workload.seq=range(1,1001)", "more points than the limit"),
        ("-m seed=range(1000000000000)", "more points than the limit"),
        ("-m workload.batch=1,2,0", "With workload.batch=0"),
        ("hydra.run.dir=r_${workload.bacth}", "workload.bacth"),
        ("hydra.run.dir=${oc.env:MFU_NOT_SET}", "MFU_NOT_SET"),
        ("hydra.run.dir=${nowhere:1}", "nowhere"),
        ("hydra.run.dir=${hydra.run.dir}", "hydra.run.dir"),
        ("hydra.run.dir=null", "hydra.run.dir"),
        ("hydra.run.dir=", "must name a folder"),
        ("hydra.run.dir=${workload}", "hydra.run.dir"),
        ("hydra.job.name=${nowhere}", "nowhere"),
        ("hydra.output_subdir=${nowhere}", "nowhere"),
        ("hydra.mode=${nowhere}", "nowhere"),
        ("+hydra.job.env_set.A=${nowhere}", "nowhere"),
        ("-m seed=1,2 hydra.sweep.dir=s_${workload.bacth}", "workload.bacth"),
        ("-m seed=1,2 hydra.sweeper.max_batch_size=${nowhere}", "nowhere"),
        ("-m seed=1,2 hydra.sweeper._target_=${nowhere}", "nowhere"),
        ("-m +hydra.sweeper.params={seed:1}", "hydra.sweeper.params"),
        ("workload.name={名:1}", "only be set in a YAML file"),
        ("workload.config.名=1", "only be set in a YAML file"),
        ("workload.config.sizes=[1\uff0c2]", "full-width comma"),
        ("workload.config.sizes=[中,2", "put it in quotes"),
        ("compile.cache=cold pipeline=[workload,flops]", "the stage 'compile' is not in the pipeline"),
        ("custom_ops=fused pipeline=[workload,flops] --cfg job", "the stage 'custom_ops' is not in the pipeline"),
        ("benchmark={iters:3} pipeline=[workload]", "the stage 'benchmark' is not in the pipeline"),
        ("+probe._target_=tests.sample_code.Probe", "the stage 'probe' is not in the pipeline"),
        ("-m custom_ops=default,fused pipeline=[workload,flops,benchmark]", "custom_ops would have no effect"),
        ("-m seed=1,2 flops.where=meta pipeline=[workload]", "flops.where would have no effect"),
        ("-m pipeline=[workload,flops],[workload] flops.where=meta,device", "pipeline of every point"),
        ("-m pipeline=[workload],[workload,flops] flops.where=meta,device", "pipeline of every point"),
        ("+experiment=tune pipeline=[workload,benchmark]", "add '~compile.strategy'"),
        ("-m +experiment=mfu_910b,tune", "experiment=tune has other axes"),
        ("-m soc=910b2,910b9", "With soc=910b9"),
        ("-m seed=1,2 workload.batch=1,2,4 sweep.paired=[seed,workload.batch]", "equally many"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_input_exits_2_with_the_way_out_and_makes_no_folder(typed, told, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(typed.split()) == 2
    assert told in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_showing_and_refusing_never_import_torch(tmp_path):
    script = """
import sys
from runner.__main__ import main
commands = ["--help", "+experiment=mfu_910b --cfg job", "workload=operators --cfg job", "benchmark.itres=1"]
assert [main(command.split()) for command in commands] == [0, 0, 0, 2]
import runner.launch, runner.sweep.command
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "mfu_910b" in done.stdout
    assert "num_hidden_layers: 16" in done.stdout


def test_help_gives_an_example_of_every_verb(capsys):
    assert main(["--help"]) == 0
    shown = set(re.findall(r"^  mfu-runner ([a-z_]+) ", capsys.readouterr().out, re.MULTILINE))
    assert shown == {module.name for module in pkgutil.iter_modules(verbs.__path__)}


def test_the_version_is_ours_and_not_hydras(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"mfu-runner {runner.__version__}\n"


def test_a_file_that_imports_its_neighbour_is_told_where_that_is(tmp_path):
    (tmp_path / "my_layers.py").touch()
    (tmp_path / "model.PY").write_text("import my_layers")
    with pytest.raises(InputError, match=f"That module is in {tmp_path}"):
        load_module(str(tmp_path / "model.PY"))


def test_the_installed_command_finds_modules_in_the_current_folder(tmp_path):
    (tmp_path / "mine.py").write_text("from runner.stages.flops import FlopsStage as Mine")
    script = "from runner.__main__ import command; command()"
    command = [sys.executable, "-P", "-c", script, "flops._target_=mine.Mine", "--cfg=job"]
    assert "mine.Mine" in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.parametrize("typed", ["bf16", "bfloat16", "BF16", "torch.bfloat16"])
def test_one_dtype_has_many_spellings(typed):
    assert plan_of(f"dtype={typed}").settings.dtype.weights == "bfloat16"


@pytest.mark.parametrize(
    ("typed", "name"), [("910B2", "910B2"), ("Ascend910B2", "910B2"), ("910_9391", "910_9391"), ("950", "950")]
)
def test_a_soc_works_as_typed(typed, name):
    assert plan_of(f"soc={typed}").settings.soc.name == name


def test_values_mean_what_was_typed():
    path = "~/模型 (新)/a b"
    workload = plan_of("workload=hf", f"workload.model={path}", "workload.checkpointing=off", "workload.name=910_9391")
    workload = workload.stages["workload"]
    assert (workload.model, workload.checkpointing, workload.name) == (path, False, "910_9391")
    assert plan_of("workload.config.vocab_size=128_256").stages["workload"].config["vocab_size"] == 128256


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("[中文,3,false]", ["中文", 3, False]),
        ("[ 中 文 , 'a,b', null, 1.5]", ["中 文", "a,b", None, 1.5]),
        ("{label:中文}", {"label": "中文"}),
        (
            "{a:{b:[é,[2,~/x]]},c:http://例.cn:80/,d:${seed}}",
            {"a": {"b": ["é", [2, "~/x"]]}, "c": "http://例.cn:80/", "d": 0},
        ),
        ("[910_9391,3]", ["910_9391", 3]),
        ("{chip:910_9391,n:1_000}", {"chip": "910_9391", "n": 1000}),
        ("${seed}号", "0号"),
        ("你好，世界", "你好，世界"),
        ("it's", "it's"),
        ("a=b#c&d[0]", "a=b#c&d[0]"),
        (r"a\,b", "a,b"),
        ("{name}_x", "{name}_x"),
        ("{}", {}),
        ("", ""),
    ],
)
def test_text_in_a_list_or_mapping_leaves_its_neighbours_their_types(typed, meant):
    plan = plan_of("workload=callable", "workload.target=m:f", f"workload.arguments.v={typed}")
    assert repr(plan.stages["workload"].arguments["v"]) == repr(meant)


@pytest.mark.parametrize(
    ("typed", "labels"),
    [
        ("m.py:kv,模型.py:a b", ["m.py:kv", "模型.py:a b"]),
        ("choice(中,2)", ["中", "2"]),
        ("it's,'a,b'", ["it's", "a,b"]),
    ],
)
def test_swept_values_are_labelled_as_typed(typed, labels):
    (axis,) = Composer().axes([f"workload.target={typed}"])
    assert [axis.label(position) for position in range(2)] == labels


def test_an_experiments_own_settings_may_belong_to_stages_that_are_left_out():
    assert list(plan_of("+experiment=mfu_910b", "pipeline=[workload,flops]").stages) == ["workload", "flops"]


@pytest.mark.parametrize(
    "files", [{"mine": "mine"}, {"mine": "other", "other": "mine"}, {"mine": "mfu_910b", "mfu_910b": "mfu_910b"}]
)
def test_defaults_that_lead_back_to_their_own_file_are_named(tmp_path, files):
    (tmp_path / "experiment").mkdir()
    for name, base in files.items():
        (tmp_path / f"experiment/{name}.yaml").write_text(f"defaults: [{base}]\nseed: 1\n")
    with pytest.raises(InputError, match=r"lists itself under `defaults`.*mine\.yaml"):
        plan_of("+experiment=mine", config_dir=tmp_path)


CLEAN = "defaults:\n  - override /soc: '910_9391'\n  - override /dtype: fp16\nworkload:\n  batch: 3\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mine.yaml", "# @package _global_\n" + CLEAN),
        ("mine.yaml", CLEAN),
        ("mine.yml", CLEAN),
        ("mine.yaml", "\ufeff# @package _global_\r\n" + CLEAN.replace("\n", "\r\n")),
        ("mine.yaml", "# 我的实验\n# @package _global_\n" + CLEAN),
        ("mine.yaml", "---\n# @package _global_\n" + CLEAN),
        ("mine.yaml", CLEAN.replace("'", "").replace("override ", "")),
        ("mine.yaml", "soc: 910_9391\ndtype: float16\nbenchmark:\nworkload:\n  batch: 3\n"),
        ("mfu_910b.yaml", CLEAN),
    ],
)
def test_an_experiment_takes_effect_however_it_was_saved(tmp_path, name, text):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / name).write_bytes(text.encode())
    plan = plan_of(f"+experiment={name.partition('.')[0]}", config_dir=tmp_path)
    workload = plan.stages["workload"]
    assert (plan.settings.soc.name, plan.settings.dtype.name, workload.batch, workload.name) == (
        "910_9391",
        "fp16",
        3,
        "tiny",
    )


def test_the_command_line_wins_over_an_experiments_choice(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("defaults: [mfu_910b]\nsoc: 950\ndtype: fp16\n")
    plan = plan_of("+experiment=mine", "dtype=fp32", config_dir=tmp_path)
    assert (plan.settings.soc.name, plan.settings.dtype.name, plan.stages["workload"].name) == (
        "950",
        "fp32",
        "llama_1b",
    )


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("benchmark:\n  iters:99\n", "as `key: value`"),
        ("benchmark:\n  iters\uff1a99\n", "line 2, has a full-width colon"),
        ("benchmark:\n\u3000iters: 99\n", "line 2, is indented with a full-width"),
        ("benchmark:\n\titers: 99\n", "line 2, is indented with a tab"),
        ("benchmark:\n  iters: 9\nbenchmark:\n  warmup: 1\n", "line 3: 'benchmark' is given twice"),
        ("benchmark:\n  itres: 9\n", "Did you mean 'benchmark.iters'"),
        ("benchmark:\n  iters: 9\n warmup: 1\n", "line 3"),
        ("", "must hold `key: value` lines"),
        ("seed:\u00a03\n", "line 1, has a full-width or no-break space"),
        ("defaults: mfu_910b\n", "`defaults` is a list"),
        ("defaults: [1]\n", "defaults"),
        ("seed: ${seed}\n", "seed"),
        ("- a\n", "must hold `key: value` lines"),
        ("seed: !!python/object/apply:os.getpid []\n", "line 1"),
        (BOMB, "once its aliases are expanded"),
        ("a: &a [*a]\n", "nested more than"),
        ("a: " + "[" * 40 + "]" * 40, "nested more than"),
        ("b: " + "[" * 100_000 + "]" * 100_000, "nest"),
        ("#" * 2_000_000, "larger than the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistyped_experiment_is_named(tmp_path, text, told):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=told):
        plan_of("+experiment=mine", config_dir=tmp_path)


def test_a_users_chip_is_one_file(tmp_path):
    (tmp_path / "soc").mkdir()
    text = "name: mine\nkind: cpu\ndtypes: [bf16]\npeak:\n  bf16: {value: 2e12, source: its data sheet}\n"
    (tmp_path / "soc/mine.yml").write_text(text)
    settings = plan_of("soc=mine", config_dir=tmp_path).settings
    assert settings.soc.peak["bf16"].value == 2e12
    assert settings.presets[0] == settings.soc


def test_built_in_presets_pass_the_type_checks_that_loading_skips():
    files = [path for path in yaml_files(conf.FOLDER / "soc") if path.stem != "auto"]
    checked = [asdict(build_section(Preset, read_yaml(path), "soc")) for path in files]
    assert checked == [asdict(soc) for soc in Composer().presets]


@pytest.mark.parametrize(
    "path", [*yaml_files(conf.FOLDER / "experiment"), *yaml_files(conf.FOLDER / "workload")], ids=lambda path: path.stem
)
def test_every_shipped_experiment_and_workload_composes(path):
    needed = {"trace": ["workload.path=trace.json"]}.get(path.stem, [])
    assert "workload" in plan_of(f"{path.parent.name}={path.stem}", *needed).stages
