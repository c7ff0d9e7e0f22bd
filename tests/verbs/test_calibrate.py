import pytest

from runner.__main__ import main
from runner.config.composer import Composer
from runner.devices.detect import find_kind
from runner.predict.chip import chip_model
from runner.predict.kernels import Matmul
from runner.timing.ceiling import measure_ceiling


@pytest.mark.parametrize(
    "kind", ["cpu", *(pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("cuda", "npu"))]
)
def test_it_writes_a_preset_that_predicts_the_chip_and_invents_no_peak(kind, tmp_path, capsys):
    folder, device = tmp_path / "my conf", find_kind(kind)()
    assert main(["calibrate", "--device", kind, "--rounds", "1", "--name", "Mine", "--config-dir", str(folder)]) == 0
    assert f"--config-dir '{folder}' soc=mine" in capsys.readouterr().out

    composer, known = Composer(folder), device.match(Composer(None).presets)
    axes = composer.axes(["soc=mine"])
    preset = composer.plan(composer.compose([axis.override() for axis in axes]), axes).settings.soc
    assert preset.peak == (known.peak if known else {})
    assert device.match(composer.presets).name == "Mine"
    chip = chip_model(preset)
    assert chip.borrowed_from is None
    assert device.name in chip.basis
    ceiling = measure_ceiling(device, "fp32" if kind == "cpu" else "bf16")
    product = Matmul(ceiling.size, ceiling.size, ceiling.size, ceiling.dtype)
    # Wide, since other tests share the cores.
    assert 0.1 < product.flops / chip.seconds(product) / ceiling.flops < 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--name", "TAKEN"], "none is overwritten"),
        (["--name", "h100sxm"], "already has that name"),
        (["--name", "../up"], "must start with a letter"),
        (["--rounds", "0"], "--rounds"),
        (["--config-dir", "my_conf/soc/taken.yaml"], "taken.yaml"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (taken := tmp_path / "my_conf/soc/taken.yaml").parent.mkdir(parents=True)
    taken.write_text("name: taken\nkind: cpu\n")
    assert main(["calibrate", *arguments]) != 0
    error = capsys.readouterr().err
    assert message in error
    assert "Measuring" not in error
    assert list(taken.parent.iterdir()) == [taken]
    assert taken.read_text() == "name: taken\nkind: cpu\n"
