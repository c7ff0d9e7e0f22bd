import os
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from runner import caches

UNIT = 2**16
CHURN = """
import os, sys
from pathlib import Path
from runner import caches

root = Path(sys.argv[1])
for turn in range(150):
    folder = caches.newest_generation(root, f"key{turn % 2}")
    with caches.in_use(folder):
        file = folder / str(os.getpid())
        file.write_text(str(turn))
        caches.trim(root, 0)
        assert file.read_text() == str(turn)
    caches.trim(root, 0)
"""


def use(root, key, units=0):
    folder = caches.newest_generation(root, key)
    with caches.in_use(folder), (folder / "code").open("ab") as file:
        file.write(os.urandom(units * UNIT))
    return folder


def keys_in(root):
    return {folder.name.partition("-")[0] for folder in root.iterdir()}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 3)), max_size=12))
def test_the_least_recently_used_go_first_and_no_more_than_must(tmp_path_factory, uses):
    root, expected = tmp_path_factory.mktemp("cache"), {}
    for time, (key, units) in enumerate(uses):
        # File times are too coarse to tell these uses apart.
        os.utime(use(root, key, units) / caches.LOCK, (time, time))
        caches.trim(root, 5.5 * UNIT)
        expected[key] = expected.pop(key, 0) + units
        if expected[key] > 5:
            del expected[key]
        while sum(expected.values()) > 5:
            del expected[next(iter(expected))]
        assert keys_in(root) == set(expected)


def test_a_folder_in_use_stays_and_takes_no_new_runs_once_it_is_too_large(tmp_path):
    folder = use(tmp_path, "busy", 3)
    use(tmp_path, "idle", 1)
    with caches.in_use(folder):
        caches.trim(tmp_path, 2 * UNIT)
        assert (folder / "code").stat().st_size == 3 * UNIT
        assert caches.newest_generation(tmp_path, "busy") != folder
    caches.trim(tmp_path, 2 * UNIT)
    assert (folder.exists(), keys_in(tmp_path)) == (False, {"busy", "idle"})


def test_a_folder_from_before_there_was_a_limit_is_evicted_by_its_age(tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/code").write_bytes(os.urandom(UNIT))
    os.utime(tmp_path / "first", (0, 0))
    use(tmp_path, "new", 1)
    for units, left in ((3, {"first", "new"}), (1.5, {"new"})):
        caches.trim(tmp_path, units * UNIT)
        assert keys_in(tmp_path) == left


def test_runs_that_evict_all_the_time_never_take_each_others_files(tmp_path):
    runs = [subprocess.Popen([sys.executable, "-c", CHURN, tmp_path]) for _ in range(3)]
    assert [run.wait() for run in runs] == [0, 0, 0]


def test_only_the_newest_files_are_kept(tmp_path):
    for age, name in enumerate("cab"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 100 - age))
    caches.keep_newest_files(tmp_path, 2)
    assert {file.name for file in tmp_path.iterdir()} == {"a", "c"}


def test_a_folder_that_is_evicted_while_it_is_made_is_made_again(tmp_path, monkeypatch):
    (folder := tmp_path / "key-0").mkdir()
    make = os.mkdir

    def find_it_then_lose_it(path, *args):
        monkeypatch.undo()
        try:
            make(path, *args)
        finally:
            folder.rmdir()

    monkeypatch.setattr(os, "mkdir", find_it_then_lose_it)
    with caches.in_use(folder):
        assert folder.is_dir()
