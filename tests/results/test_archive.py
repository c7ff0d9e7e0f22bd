import hashlib
import json
import random
import stat
import zipfile
from contextlib import closing

import pytest

from runner.__main__ import main
from runner.errors import InputError
from runner.results import archive
from runner.results.archive import Archive, pack
from runner.results.reader import open_stored
from tests.results import samples


@pytest.fixture
def run(tmp_path):
    return samples.write_run(tmp_path / "模型 run", samples.profiled_case(), code="x = 1\n")


@pytest.fixture
def packed(run, tmp_path):
    pack(run, tmp_path / "packed.zip")
    return tmp_path / "packed.zip"


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def members(path):
    with zipfile.ZipFile(path) as source:
        return {name: source.read(name) for name in source.namelist()}


def zipped(path, files, *, signed=False, method=zipfile.ZIP_DEFLATED):
    """`signed` gives it a manifest that matches, as someone who meant harm would."""
    if signed:
        checksums = {getattr(name, "filename", name): hashlib.sha256(data).hexdigest() for name, data in files.items()}
        files = {**files, "manifest.json": json.dumps({"format": 1, "sha256": checksums})}
    with zipfile.ZipFile(path, "w", method) as target:
        for name, data in files.items():
            target.writestr(name, data)
    return path


def test_unpacking_gives_back_every_byte(run, tmp_path):
    assert main(["archive", str(run)]) == 0
    moved = (tmp_path / "模型 run.zip").rename(tmp_path / "renamed.bin")
    assert main(["archive", "--check", str(moved)]) == 0
    assert main(["archive", "--unpack", str(moved)]) == 0
    assert contents(tmp_path / "renamed") == contents(run)


def test_the_manifest_holds_the_sha256_of_each_file(run, packed):
    expected = {name: hashlib.sha256(data).hexdigest() for name, data in contents(run).items()}
    assert json.loads(members(packed)["manifest.json"]) == {"format": 1, "sha256": expected}


def test_caches_and_links_stay_out(run, tmp_path):
    before = set(contents(run))
    for name in ("2_compile/cache/a.so", "torchinductor_me/b.py", "__pycache__/c.pyc", "other/CACHEDIR.TAG"):
        (run / name).parent.mkdir()
        (run / name).write_text("cached")
    (tmp_path / "private.txt").write_text("private")
    (run / "link").symlink_to(tmp_path / "private.txt")
    pack(run, tmp_path / "out.zip")
    assert set(members(tmp_path / "out.zip")) == before | {"manifest.json"}


def test_a_point_named_like_a_cache_is_kept(tmp_path):
    samples.write_run(tmp_path / "sweep/0_kv_cache", samples.case())
    assert pack(tmp_path / "sweep", tmp_path / "out.zip") == 1


def test_nothing_is_overwritten(run, packed, capsys):
    before = packed.read_bytes()
    assert main(["archive", str(run), "-o", str(packed)]) == 2
    assert main(["archive", "--unpack", str(packed), "-o", str(run)]) == 2
    assert capsys.readouterr().err.count("already exists") == 2
    assert packed.read_bytes() == before


def test_a_folder_that_is_no_run_is_refused(tmp_path, capsys):
    assert main(["archive", str(tmp_path)]) == 2
    assert "holds no result.json" in capsys.readouterr().err
    samples.write_run(tmp_path / "outputs/run", samples.case())
    assert main(["archive", str(tmp_path)]) == 2
    assert "one run or one sweep" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2_compile/timeline.jsonl": b"{}"}, "timeline.jsonl does not match its checksum"),
        ({"extra.py": b""}, "extra.py was added"),
        ({"result.json": None}, "result.json is missing"),
        ({"manifest.json": None}, "has no manifest.json"),
        ({"manifest.json": b'{"format": 2}'}, "format 2.*Upgrade"),
        ({"manifest.json": b'{"format": 1, "sha256": []}'}, "Expected `object`, got `array`.*sha256"),
    ],
)
def test_an_altered_archive_says_what_changed(packed, change, message):
    zipped(packed, {name: data for name, data in (members(packed) | change).items() if data is not None})
    with pytest.raises(InputError, match=message):
        Archive(packed)


def test_a_large_archive_is_checked_as_it_is_read(packed, monkeypatch):
    monkeypatch.setattr(archive, "MOST_BYTES_CHECKED_ON_OPENING", 0)
    zipped(packed, members(packed) | {"result.json": b"{}"})
    with closing(Archive(packed)) as opened:
        assert opened.read("2_compile/events/1/inductor_output.py") == b"x = 1\n"
        with pytest.raises(InputError, match="does not match its checksum"):
            opened.read("result.json")


def test_damage_is_refused_or_harmless(run, packed):
    """A flipped bit may fall in a date, say. It never changes what is read, and never gives a traceback."""
    whole, expected, chance = packed.read_bytes(), contents(run), random.Random(0)
    for length in range(0, len(whole), 97):
        packed.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            Archive(packed)
    refused = 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        packed.write_bytes(damaged)
        try:
            with closing(Archive(packed)) as opened:
                assert {name: opened.read(name) for name in expected} == expected
        except InputError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("name", ["../out", "a/../../out", "{tmp}/out", "..\\out", "C:out", "a//b", "./a"])
def test_no_name_leads_outside(tmp_path, name, capsys):
    (tmp_path / "in").mkdir()
    bad = zipped(tmp_path / "in/bad.zip", {name.format(tmp=tmp_path): b"x"}, signed=True)
    assert main(["archive", "--unpack", str(bad)]) == 2
    assert "outside its folder" in capsys.readouterr().err
    assert set(contents(tmp_path)) == {"in/bad.zip"}


def test_a_link_is_refused(tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with pytest.raises(InputError, match="link is a link"):
        Archive(zipped(tmp_path / "bad.zip", {link: b".."}, signed=True))


def test_nothing_unpacks_past_the_limit(run, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MOST_BYTES", 1000)
    with pytest.raises(InputError, match="may hold 1,000 bytes"):
        Archive(zipped(tmp_path / "large.zip", {"zeros": bytes(1001)}, signed=True))
    with pytest.raises(InputError, match="may hold 1,000 bytes"):
        pack(run, tmp_path / "out.zip")


def test_an_entry_that_understates_its_size_is_refused(tmp_path):
    path = zipped(tmp_path / "lying.zip", {"zeros": bytes(2**20)}, signed=True)
    path.write_bytes(path.read_bytes().replace((2**20).to_bytes(4, "little"), (10).to_bytes(4, "little")))
    with pytest.raises(InputError, match="zeros cannot be read"):
        Archive(path)


def test_a_method_that_cannot_be_unpacked_in_steps_is_refused(tmp_path):
    with pytest.raises(InputError, match="compressed in a way that is not ours"):
        Archive(zipped(tmp_path / "bz2.zip", {"a": b"a"}, signed=True, method=zipfile.ZIP_BZIP2))


def test_a_failed_unpacking_leaves_nothing(tmp_path):
    clash = zipped(tmp_path / "clash.zip", {"a": b"a file", "a/b": b"below a file"}, signed=True)
    assert main(["archive", "--unpack", str(clash)]) != 0
    assert [file.name for file in tmp_path.iterdir()] == ["clash.zip"]


def test_code_in_an_archive_is_only_text(tmp_path):
    touched = tmp_path / "touched"
    run = samples.write_run(tmp_path / "run", samples.profiled_case(), code=f"open({str(touched)!r}, 'w')")
    pack(run, tmp_path / "run.zip")
    for verb in (["report"], ["compare", str(run)]):
        assert main([*verb, str(tmp_path / "run.zip")]) == 0
    assert "touched" in (tmp_path / "run.html").read_text()
    assert not touched.exists()


def test_a_sweep_reads_the_same_from_its_archive(tmp_path):
    sweep = samples.write_sweep(tmp_path / "sweep", {"n": list(range(12))}, lambda n: [samples.case(f"case{n}")])
    for other in ("0/parts/repeat1", ".unfinished/0_3"):
        samples.write_run(sweep / other, samples.case("not a point"))
    pack(sweep, tmp_path / "sweep.zip")
    for path in (sweep, tmp_path / "sweep.zip"):
        with open_stored(path) as stored:
            read = [(run.swept, run.result["cases"][0]["name"]) for run in stored.runs]
        assert read == [({"n": str(n)}, f"case{n}") for n in range(12)]
