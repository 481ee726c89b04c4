"""The `suggest` command, with a tiny model's embeddings."""

import os
import shutil

import pytest

from plml_tf import suggest
from plml_tf.data.sources.reader import open_source
from plml_tf.errors import UserError
from plml_tf.suggest import suggest_images
from plml_tf.utils.spreadsheets import write_csv
from tests.browser import browser, browser_page  # noqa: F401
from tests.support import generate_color_images, read_csv, write_images

NUM_CLASSES, CLASS_SIZE = 4, 8


@pytest.fixture
def pool(tmp_path):
    """Returns a directory with a subdirectory for each class, which `suggest` must not use."""
    for index, images in enumerate(generate_color_images(NUM_CLASSES, CLASS_SIZE)):
        write_images(tmp_path / "pool" / f"class{index}", images)
    return tmp_path / "pool"


@pytest.fixture
def run_suggest(pool, finished_run, monkeypatch):
    """Returns a function from flags to the exit status, in the pool's parent directory."""
    monkeypatch.chdir(pool.parent)
    common_flags = ["suggest", "--unlabeled=pool", f"--model={finished_run / 'export'}"]
    return lambda *flags: suggest.main([*common_flags, *flags])


def get_class_name(path):
    return os.path.basename(os.path.dirname(path))


def test_suggest_rounds_from_no_labels_to_training_table(run_suggest, pool, browser_page):  # noqa: F811
    assert run_suggest("--count=4", "--output=out/round1.csv") == 0
    first_rows = read_csv(pool.parent / "out/round1.csv")
    assert [list(row.items())[1:] for row in first_rows] == [[("label", "")]] * 4
    assert len({get_class_name(row["path"]) for row in first_rows}) == NUM_CLASSES

    browser_page.goto((pool.parent / "out/round1.html").as_uri())
    for row in first_rows:
        browser_page.fill("#class-name", get_class_name(row["path"]))
        browser_page.keyboard.press("Enter")
    with browser_page.expect_download() as download:
        browser_page.click("#save")
    download.value.save_as(pool.parent / "downloads/labels.csv")

    assert run_suggest("--labeled=downloads/labels.csv", "--count=6", "--output=round2.csv") == 0
    rows = read_csv(pool.parent / "round2.csv")
    assert rows[:4] == [row | {"label": get_class_name(row["path"])} for row in first_rows]
    assert [row["label"] for row in rows[4:]] == [""] * 6
    assert len({row["path"] for row in rows}) == 10
    source = open_source("round2.csv", "pool")
    assert (len(source.class_names), source.image_count) == (NUM_CLASSES, NUM_CLASSES * CLASS_SIZE)
    browser_page.goto((pool.parent / "round2.html").as_uri())
    first_choice = browser_page.locator("#choices .class-name").first.text_content()
    assert first_choice == get_class_name(rows[4]["path"])


def test_suggest_images_finds_class_without_label_and_omits_copies(pool, finished_run, tmp_path):
    for name in ("class0", "class1", "class2"):
        shutil.copytree(pool / name, tmp_path / "labeled" / name)
    arguments = {"labeled": tmp_path / "labeled", "model": finished_run / "export"}
    paths = suggest_images(pool, 100, **arguments).paths
    assert sorted(paths) == sorted(map(str, (pool / "class3").iterdir()))
    assert not list(tmp_path.glob("*.csv"))


def test_suggest_keeps_splits_and_skipped_rows(run_suggest, pool):
    paths = sorted(map(str, pool.rglob("*.png")))
    rows = [[paths[9], "b", "train"], [paths[1], "a", "test"], [paths[17], "", "train"]]
    rows.append([paths[0], "a", "train"])
    write_csv(pool.parent / "labels.csv", ["path", "label", "split"], rows)
    assert run_suggest("--labeled=labels.csv", "--count=50", "--output=next.csv") == 0
    actual = [list(row.values()) for row in read_csv(pool.parent / "next.csv")]
    assert actual[:4] == rows
    assert sorted(row[0] for row in actual) == paths


def test_suggest_chooses_from_table_that_lists_whole_pool(run_suggest, pool):
    rows = [[str(path), ""] for path in sorted(pool.rglob("*.png"))]
    write_csv(pool.parent / "labels.csv", ["path", "label"], rows)
    assert run_suggest("--labeled=labels.csv", "--count=4", "--output=next.csv") == 0
    actual = [row["path"] for row in read_csv(pool.parent / "next.csv")]
    assert sorted(actual) == [row[0] for row in rows]
    assert len(set(map(get_class_name, actual[-4:]))) == NUM_CLASSES


def test_suggest_replaces_edited_table_only_with_overwrite(run_suggest, pool, capsys):
    table_path, flags = pool.parent / "labels.csv", ["--count=2", "--output=labels.csv"]
    assert run_suggest(*flags) == 0
    table_path.write_text(edited := table_path.read_text().replace(",\n", ",cat\n"))
    assert run_suggest(*flags, "--labeled=labels.csv") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert table_path.read_text() == edited
    assert run_suggest(*flags, "--labeled=labels.csv", "--overwrite") == 0
    assert [row["label"] for row in read_csv(table_path)] == ["cat", "cat", "", ""]


def test_suggest_names_unusable_files_and_uses_the_rest(run_suggest, pool, capsys):
    (pool / "empty.png").touch()
    shutil.move(next(pool.glob("class0/*")), pool / "line\nbreak.png")
    assert run_suggest("--count=50", "--output=labels.csv") == 1
    message = capsys.readouterr().err
    assert "empty.png: empty" in message
    assert r"line\nbreak.png" in message
    assert len(read_csv(pool.parent / "labels.csv")) == NUM_CLASSES * CLASS_SIZE - 1


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--output=a.csv"], "Pass --unlabeled, --count and --output"),
        (["--count=0", "--output=a.csv"], "--count=0 must be between 1 and 2000"),
        (["--count=1", "--output=a.html"], "must end in .csv"),
        (["--count=1", "--output=a.csv", "--labeled=absent"], "absent does not exist"),
        (["--count=1", "--output=a.csv", "--unlabeled=absent"], "absent does not exist"),
        (["--count=1", "--output=a.csv", "--model=absent"], "absent"),
        (["--count=1", "--output=a.csv", "--labeled=pool"], "no image that still needs a label"),
    ],
)
def test_suggest_rejects_invalid_flags(run_suggest, pool, capsys, flags, expected):
    assert run_suggest(*flags) == 1
    assert expected in capsys.readouterr().err
    assert os.listdir(pool.parent) == ["pool"]


def test_suggest_images_rejects_count_past_limit(pool, monkeypatch):
    monkeypatch.setattr(suggest, "MAX_COUNT", 10)
    with pytest.raises(UserError, match="--count=11 must be between 1 and 10"):
        suggest_images(pool, 11)
