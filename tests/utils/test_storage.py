"""The guard on outputs, and what a write keeps: modes, links and other jobs' work."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from flagprompt import FlagpromptError
from flagprompt.utils.storage import Output, atomic, scratch_name, sweep


def put(path, text="new", **guard):
    with Output(path, **guard).writing() as partial:
        partial.write_text(text)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_file_is_replaced_only_on_request(write):
    path = write("notes.csv", "old")
    with pytest.raises(FlagpromptError, match=r"already there.*--overwrite"):
        Output(path)
    put(path, overwrite=True)
    assert [each.read_text() for each in path.parent.iterdir()] == ["new"]


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    path = tmp_path / "notes.csv"
    with pytest.raises(FlagpromptError, match="already there"), Output(path).writing() as partial:
        partial.write_text("new")
        path.write_text("typed meanwhile")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["typed meanwhile"]


def test_an_input_is_never_replaced_under_any_of_its_names(tmp_path):
    (rows := tmp_path / "data/rows.csv").parent.mkdir()
    rows.write_text("old")
    (tmp_path / "soft.csv").symlink_to(rows)
    (tmp_path / "hard.csv").hardlink_to(rows)
    for name in ("data/rows.csv", "data/../data/rows.csv", "soft.csv", "hard.csv"):
        for read in (rows, tmp_path / "soft.csv", rows.parent):
            with pytest.raises(FlagpromptError, match="is the input"):
                Output(tmp_path / name, overwrite=True, inputs=[None, "some/hub-name", read])


def test_what_cannot_be_written_is_refused_at_once(write, tmp_path):
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "loop.csv").symlink_to("loop.csv")
    write("file", "old")
    for name, cause in (("folder.csv", "is a folder"), ("loop.csv", "not a file"), ("file/a/b.csv", "writable folder")):
        with pytest.raises(FlagpromptError, match=cause):
            Output(tmp_path / name, overwrite=True)


@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_the_umask_decides_for_new_files(tmp_path, umask):
    before = os.umask(umask)
    try:
        with atomic(tmp_path / "model") as partial:
            (partial / "inner").mkdir(parents=True)
            save_file({"weight": np.zeros(2)}, partial / "inner/model.safetensors")
        with atomic(tmp_path / "head.safetensors") as partial:
            save_file({"weight": np.zeros(2)}, partial)
    finally:
        os.umask(before)
    found = {(path.is_dir(), mode(path)) for path in tmp_path.rglob("*")}
    assert found == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.mark.parametrize("kept", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_and_is_private_until_then(write, kept):
    (path := write("notes.csv", "old")).chmod(kept)
    with Output(path, overwrite=True).writing() as partial:
        partial.write_text("new")
        assert mode(partial.parent) == 0o700
    assert (path.read_text(), mode(path)) == ("new", kept)


def test_links_are_written_through(write, tmp_path):
    real, soft, hard = write("real.txt", "the old text"), tmp_path / "soft.csv", tmp_path / "hard.csv"
    soft.symlink_to("real.txt")
    put(soft, "through the link", overwrite=True)
    assert (soft.is_symlink(), real.read_text()) == (True, "through the link")
    hard.hardlink_to(real)
    put(hard, "short", overwrite=True)
    assert (hard.samefile(real), real.read_text()) == (True, "short")
    (tmp_path / "ahead.csv").symlink_to("later/target.csv")
    put(tmp_path / "ahead.csv")
    assert (tmp_path / "later/target.csv").read_text() == "new"


def test_a_pipe_is_written_into(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    with ThreadPoolExecutor() as threads:
        read = threads.submit(pipe.read_text)
        put(pipe)
    assert (read.result(), pipe.is_fifo()) == ("new", True)


def test_a_sweep_takes_only_what_dead_jobs_left(tmp_path):
    (tmp_path / scratch_name()).touch()
    (tmp_path / scratch_name() / "new").mkdir(parents=True)
    with atomic(tmp_path / "notes.csv") as partial:
        partial.write_text("new")
        sweep(tmp_path)
        assert len(list(tmp_path.iterdir())) == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]
