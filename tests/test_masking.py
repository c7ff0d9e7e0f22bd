import json
import zipfile

import pytest
import yaml

from runner.__main__ import main
from runner.masking import MASK, Secrets
from tests.results.samples import case, five, write_run
from tests.sample_code import QUICK

# Made up, and put together here so that no scanner takes them for real ones.
HUB_TOKEN = "hf_" + "Zq7" * 11
FROM_VARIABLE, TYPED = "plain-looking-value", "p=ss:w0rd 7"
MODEL = """
import logging, torch

def build(device, dtype, broken=False, **given):
    print("given", given)
    logging.getLogger("runner.mine").warning("given %s", given)
    if broken:
        raise ValueError(f"refused: {given}")
    assert "mask" not in str(given) and "$" not in str(given)
    name = given.get("token", "")
    return (lambda x: x + len(name)), (torch.ones(2, device=device, dtype=dtype),)
"""
CALLABLE = ("device=cpu", "workload=callable", "workload.target=model.py:build")


@pytest.mark.parametrize(
    "key", ["token", "a.hf_token", "HF_TOKEN", "apiKey", "x.X-Api-Key", "password", "credentials.user", "Authorization"]
)
def test_a_secret_is_known_by_its_key(key):
    config = {key: "hunter2"}
    assert Secrets().learn(config).masked([config, "bad login hunter2!"]) == [{key: MASK}, f"bad login {MASK}!"]


@pytest.mark.parametrize(
    "setting",
    [
        {"tokens": 4096},
        {"max_new_tokens": "plenty-of-them"},
        {"tokenizer": "Qwen/Qwen2.5-7B"},
        {"pad_token_id": 151643},
        {"eos_token": "endoftext"},
        {"token": 151643},
        {"token": "<|im_end|>"},
        {"token": True},
        {"cache_key": "attention"},
        {"author": "somebody"},
        {"target": "hf_modelingutilities.task-list-of-24-long-words:build"},
        {"url": "https://example.org:8080/a@b"},
    ],
    ids=str,
)
def test_ordinary_settings_stay(setting):
    assert Secrets().learn(setting).masked(setting) == setting


@pytest.mark.parametrize(
    "text",
    [
        HUB_TOKEN,
        "ghp_" + "a1" * 18,
        "sk-" + "proj-A1" * 5,
        "AKIA" + "Q2" * 8,
        "https://me:{}@host/x",
        "https://host/x?token={}&a=1",
        "Bearer {}",
    ],
)
def test_a_secret_is_known_by_its_shape(text):
    secret = "s3cr3t" * 3 if "{}" in text else text
    assert secret not in Secrets().mask(f"failed on {text.format(secret)}.")


def test_a_short_secret_is_masked_only_after_its_name():
    secrets = Secrets().learn({"db": {"password": 123456}})
    data = {"password": 123456, "flops": 123456, "note": "123456 calls, {'password': 123456}"}
    assert secrets.masked(data) == {"password": MASK, "flops": 123456, "note": f"123456 calls, {{'password': {MASK}}}"}


def test_a_scripts_arguments():
    argv = ["train.py", "--hf-token", "abc", "--api_key=k3y", "--tokens", "512", "--lr", "3e-4", "db={password:pw,n:1}"]
    expected = [*argv[:2], MASK, f"--api_key={MASK}", *argv[4:8], f"db={{password:{MASK},n:1}}"]
    assert Secrets().masked_arguments(argv) == expected


def leaked(folder, *secrets, output=""):
    """Where any of the secrets, or the first word of one, can be read."""
    contents = {"the terminal": output.encode()}
    for file in folder.rglob("*"):
        contents[str(file)] = str(file).encode() + (file.read_bytes() if file.is_file() else b"")
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as packed:
                contents |= {f"{file}/{name}": packed.read(name) for name in packed.namelist()}
    marks = [mark.encode() for secret in secrets for mark in (secret, secret.replace(":", " ").split()[-2:][0])]
    return [name for name, content in contents.items() if any(len(mark) > 3 and mark in content for mark in marks)]


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    return tmp_path / "shared"


def test_no_secret_of_a_run_is_stored_and_rerun_finds_or_asks_for_each(run_command, shared, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text("workload:\n  arguments:\n    api_key: zq-in-a-file\n")
    variables = {"HF_TOKEN": HUB_TOKEN, "MINE": FROM_VARIABLE, "STEP": "forward", "ROWS": "12"}
    arguments = {"token": "${oc.env:HF_TOKEN}", "login": "me/${oc.env:MINE}", "rows": "${oc.env:ROWS}"}
    typed = [f"workload.arguments.{key}={value}" for key, value in {**arguments, "password": TYPED}.items()]
    settings = ("workload.step=${oc.env:STEP}", "workload.tokens=64", "compile.backend=eager", *QUICK)
    where = ("--config-dir=conf", "+experiment=mine", f"hydra.run.dir={shared}/run", "hydra.job.env_copy=[HF_TOKEN]")
    output = run_command(*CALLABLE, *typed, *settings, *where, env=variables).output
    result = json.loads((shared / "run/result.json").read_text())
    assert result["status"] == "ok", output
    workload = result["config"]["workload"]
    assert workload["arguments"] == {**arguments, "rows": "12", "password": MASK, "api_key": MASK}
    assert (workload["step"], workload["tokens"]) == ("forward", 64)
    assert "given" in (shared / "run/runner.log").read_text()
    assert yaml.safe_load((shared / "run/.hydra/config.yaml").read_text())["workload"]["tokens"] == 64

    rerun = ("rerun", shared / "run", f"hydra.run.dir={shared}/again", "pipeline=[workload]")
    refused = run_command(*rerun, env=variables)
    assert refused.exit_status == 2
    assert all(f"workload.arguments.{key}=..." in refused.output for key in ("password", "api_key"))
    rerun += (typed[-1], "workload.arguments.api_key=zq-in-a-file")
    assert "'MINE' not found" in run_command(*rerun, env={"HF_TOKEN": HUB_TOKEN}).output
    again = run_command(*rerun, env=variables)
    assert again.exit_status == 0, again.output
    assert json.loads((shared / "again/result.json").read_text())["config"]["workload"] == workload
    assert "cannot be built" not in (shared / "again/runner.log").read_text()
    assert main(["archive", str(shared / "run")]) == 0
    assert leaked(shared, HUB_TOKEN, FROM_VARIABLE, TYPED, "zq-in-a-file", output=output + again.output) == []


def test_no_secret_of_a_sweep_is_stored_and_resume_asks_for_it(run_command, shared):
    axes = ("workload.arguments.token=first-s3cret,second-s3cret", "workload.arguments.broken=false,true")
    settings = ("sweep.paired=[workload.arguments.token,workload.arguments.broken]", "pipeline=[workload,flops]")
    variable, variables = "workload.arguments.login=${oc.env:MINE}", {"MINE": FROM_VARIABLE}
    output = run_command("-m", *CALLABLE, *axes, *settings, variable, f"hydra.sweep.dir={shared}", env=variables).output
    assert "refused: {" in output
    (shared / "0_masked_1_False/result.json").unlink()
    assert "add workload.arguments.token=..." in run_command("resume", shared, env=variables).output
    output += run_command("resume", shared, axes[0], env=variables).output
    assert [point["status"] for point in json.loads((shared / "summary.json").read_text())["points"]] == [
        "ok",
        "failed",
    ]
    assert leaked(shared, "s3cret", FROM_VARIABLE, output=output) == []


def test_a_cluster_launcher_and_a_tuned_experiment_hold_only_the_variables_name(run_command, shared):
    settings = ("workload.arguments.login=${oc.env:MINE}", "pipeline=[workload,benchmark]", *QUICK, "sweep.trials=1")
    where = ("hydra/launcher=submitit_local", f"hydra.sweep.dir={shared}")
    outcome = run_command("-m", *CALLABLE, *settings, "seed=0,1", *where, env={"MINE": FROM_VARIABLE})
    assert outcome.exit_status == 0, outcome.output
    tuned = yaml.safe_load((shared / "experiment/tuned.yaml").read_text())
    assert tuned["workload"]["arguments"] == {"login": "${oc.env:MINE}"}
    assert leaked(shared, FROM_VARIABLE, output=outcome.output) == []


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ("workload.batch=${oc.env:HF_TOKEN}", "workload.batch"),
        ("workload.config.token=[s3cret-word", "Cannot read"),
        ("workload.config.token=s3cret-word hydra.run.dir=${hydra.job.override_dirname}", "secret in a folder's name"),
        ("-m seed=1,2 hydra.sweep.dir=${oc.env:HF_TOKEN}", "secret in a folder's name"),
        ("-m seed=1,2 workload.config.token=s3cret-word hydra/launcher=submitit_local", "${oc.env:NAME}"),
    ],
)
def test_an_error_names_no_secret(typed, told, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "s3cret-variable")
    assert main(typed.split()) == 2
    message = capsys.readouterr().err
    assert (told in message, "s3cret" in message, list(tmp_path.iterdir())) == (True, False, [])


@pytest.mark.parametrize("flags", ["--cfg job", "--cfg all --resolve", "--help", "--info config"])
def test_a_config_that_is_shown_holds_no_secret(flags, capsys, monkeypatch, tmp_path):
    (tmp_path / "experiment").mkdir()
    folded = "- it's s3cret" + " and long" * 12
    (tmp_path / "experiment/mine.yaml").write_text(yaml.safe_dump({"workload": {"config": {"password": folded}}}))
    monkeypatch.setenv("LOGIN", "s3cret-variable")
    typed = ["+experiment=mine", "workload.config.token=s3cret-word", "workload.config.login=${oc.env:LOGIN}"]
    assert main(["--config-dir", str(tmp_path), *typed, *flags.split()]) == 0
    shown = capsys.readouterr().out
    assert ("s3cret" in shown, f"token: {MASK}" in shown, "login: ${oc.env:LOGIN}" in shown) == (False, True, True)


def test_what_is_made_from_an_old_result_holds_none_of_its_secrets(tmp_path):
    arguments = {"token": "old-s3cret", "password": 123456, "login": "old-login"}
    typed = ["workload.arguments.login=${oc.env:SITE_TOKEN}"]
    timed = case(seconds=five(1), work={"arguments": arguments})
    old = write_run(
        tmp_path / "old", timed, config={"workload": {"arguments": arguments}}, code="x = 'old-s3cret'", overrides=typed
    )
    other = write_run(tmp_path / "other", case(seconds=five(1)))
    before, shared = (old / "result.json").read_bytes(), tmp_path / "shared"
    commands = [["report", old, "-o", shared / "r.html"], ["archive", old, "-o", shared / "a.zip"]]
    commands += [["compare", other, old, "-o", shared / f"c.{suffix}"] for suffix in ("json", "csv", "md", "html")]
    commands += [["report", shared / "a.zip"]]
    assert [main(list(map(str, command))) for command in commands] == [0] * 7
    assert leaked(shared, "old-s3cret", "123456", "old-login") == []
    assert (old / "result.json").read_bytes() == before
