"""Outputs never replace a user's content, and survive an interrupted write."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from plml_tf.errors import UserError
from plml_tf.utils import files
from plml_tf.utils.outputs import OverwritePolicy, check_output, write_output


def write_file(path, text, policy=OverwritePolicy.REFUSE):
    with write_output(path, policy) as temp_path:
        temp_path.write_text(text)


def write_directory(path, text, policy=OverwritePolicy.REFUSE):
    with write_output(path, policy, is_directory=True) as temp_path:
        (temp_path / "variables").mkdir(parents=True)
        (temp_path / "variables/data").write_text(text)


def test_write_output_replaces_its_own_unedited_output_even_after_a_copy(tmp_path):
    write_file(tmp_path / "a/labels.csv", "old")
    write_directory(tmp_path / "a/model", "old")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    (copy / "model/.DS_Store").write_text("viewed")
    write_file(copy / "labels.csv", "new")
    write_directory(copy / "model", "new")
    assert (copy / "labels.csv").read_text() == (copy / "model/variables/data").read_text() == "new"


@pytest.mark.parametrize("is_edit", [False, True])
def test_write_output_refuses_a_users_file_without_overwrite(tmp_path, is_edit):
    path = tmp_path / "labels.csv"
    if is_edit:
        write_file(path, "ours")
    path.write_text("user")
    with pytest.raises(UserError, match="--overwrite"):
        write_file(path, "new")
    assert path.read_text() == "user"
    write_file(path, "new", OverwritePolicy.OVERWRITE)
    assert path.read_text() == "new"
    path.write_text("user")
    with pytest.raises(UserError, match="--overwrite"):
        check_output(path)


@pytest.mark.parametrize("policy", [OverwritePolicy.REFUSE, OverwritePolicy.BACK_UP_UNRECORDED])
@pytest.mark.parametrize("name", ["variables/notes.txt", "variables/data"])
def test_write_output_names_added_and_edited_files_in_a_directory(tmp_path, name, policy):
    write_directory(tmp_path / "model", "old")
    (tmp_path / "model" / name).write_text("user")
    with pytest.raises(UserError, match=name):
        write_directory(tmp_path / "model", "new", policy)
    assert (tmp_path / "model" / name).read_text() == "user"


def test_write_output_keeps_an_edit_made_while_it_writes(tmp_path):
    def write_during_edit():
        with write_output(tmp_path / "a.csv") as temp_path:
            temp_path.write_text("new")
            (tmp_path / "a.csv").write_text("user")

    with pytest.raises(UserError, match="edited"):
        write_during_edit()
    assert (tmp_path / "a.csv").read_text() == "user"


def test_write_output_backs_up_an_unrecorded_output_once(tmp_path):
    (tmp_path / "a.csv").write_text("format 2")
    for text in ("first", "second"):
        write_file(tmp_path / "a.csv", text, OverwritePolicy.BACK_UP_UNRECORDED)
    actual = {path.name: path.read_text() for path in tmp_path.glob("a*")}
    assert actual == {"a.csv": "second", "a.backup-1.csv": "format 2"}


@pytest.mark.parametrize(("write", "mode"), [(write_file, 0o440), (write_directory, 0o750)])
def test_write_output_follows_links_and_keeps_modes(tmp_path, write, mode):
    link, target = tmp_path / "link", tmp_path / "elsewhere/target"
    link.symlink_to(target)
    write(link, "old")
    target.chmod(mode)
    write(link, "new")
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == mode
    assert (target / "variables/data" if target.is_dir() else target).read_text() == "new"


def test_write_output_writes_into_a_pipe(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_text)
        write_file(pipe, "rows")
    assert (received.result(), pipe.is_fifo(), list(tmp_path.iterdir())) == ("rows", True, [pipe])
    with pytest.raises(UserError, match="not a directory"):
        write_directory(pipe, "model", OverwritePolicy.OVERWRITE)


def test_write_output_fills_the_current_directory_only_if_it_is_empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_directory(Path("."), "old")
    with pytest.raises(UserError, match="current directory"):
        write_directory(Path("."), "new", OverwritePolicy.OVERWRITE)
    with pytest.raises(UserError, match="not a file"):
        write_file(Path("."), "new", OverwritePolicy.OVERWRITE)
    assert Path("variables/data").read_text() == "old"


def test_write_output_accepts_the_old_file_after_a_failure_before_the_rename(tmp_path, monkeypatch):
    write_file(tmp_path / "a.csv", "old")
    replace = Path.replace

    def fail_on_output(source, target):
        if target.name == "a.csv":
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_on_output)
        with pytest.raises(KeyboardInterrupt):
            write_file(tmp_path / "a.csv", "lost")
    assert (tmp_path / "a.csv").read_text() == "old"
    write_file(tmp_path / "a.csv", "new")


@pytest.mark.parametrize("can_exchange", [True, False])
def test_write_output_loses_no_directory_after_any_rename(tmp_path, monkeypatch, can_exchange):
    write_directory(tmp_path / "live/model", "old")
    snapshots = []

    def add_snapshot(rename):
        """A copy of the directory is what a SIGKILL at this moment would leave."""

        def rename_and_copy(source, target):
            result = rename(source, target)
            snapshots.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(snapshots))))
            return result

        return rename_and_copy

    with monkeypatch.context() as patch:
        exchange = add_snapshot(files._exchange_paths) if can_exchange else lambda *_: False
        patch.setattr(files, "_exchange_paths", exchange)
        patch.setattr(Path, "rename", add_snapshot(Path.rename))
        write_directory(tmp_path / "live/model", "new")
    assert snapshots
    for snapshot in snapshots:
        files.restore_interrupted_replace(snapshot / "model")
        assert (snapshot / "model/variables/data").read_text() in ("old", "new")
        write_directory(snapshot / "model", "again")
