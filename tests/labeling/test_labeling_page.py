"""The labeling page, in a real browser."""

import csv

import numpy as np
import pytest
from PIL import Image

from plml_tf.data.sources.reader import read_labeled_images
from plml_tf.data.sources.reader_options import DEFAULT_OPTIONS
from plml_tf.data.sources.source import UNLABELED, EncodedImage
from plml_tf.report.labeling_page import LabelingTask, render_labeling_page
from tests.browser import browser, browser_page  # noqa: F401

MARKUP = "</script><img src=x onerror=alert(1)>"
CLASS_NAMES = ["cat", MARKUP, "=1+1"]
FILE_NAMES = ["a.png", '<b>"b", é.png', "=c.png", "d.png"]


@pytest.fixture(scope="module")
def page_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    paths = [str(directory / name) for name in ["example.png", *FILE_NAMES]]
    for path in paths:
        Image.new("RGB", (2000, 1000), "teal").save(path)
    example, *images = (EncodedImage(path, UNLABELED, path) for path in paths)
    task = LabelingTask(
        rows=[["path", "label"], [paths[0], "cat"], *([path, ""] for path in paths[1:])],
        images=images,
        logits=np.array([[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.1, 0.3, 0.6], [1, 0, 0]]),
        nodes=np.array([[1, 0], [0, 1], [0, 1], [1, 0]]),
        class_names=CLASS_NAMES,
        class_examples={0: example},
    )
    html = render_labeling_page(task, directory / "round.csv")
    (directory / "round.html").write_text(html, "utf-8")
    return directory / "round.html"


@pytest.fixture
def page(browser_page, page_path):  # noqa: F811
    browser_page.goto(page_path.as_uri())
    return browser_page


def type_class_name(page, name):
    page.keyboard.press("n")
    page.keyboard.insert_text(name)
    page.keyboard.press("Enter")


def get_choices(page):
    return page.locator("#choices .class-name").all_text_contents()


def get_labels(page):
    return page.locator("#filmstrip span").all_text_contents()


def save_table(page, directory):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    assert download.value.suggested_filename == "round.csv"
    download.value.save_as(directory / "round.csv")
    return directory / "round.csv"


def test_page_saves_table_that_reader_accepts(page, page_path, tmp_path):
    page.keyboard.type("11")
    type_class_name(page, ' @new,  "dog" ')
    page.keyboard.press("s")
    table_path = save_table(page, tmp_path)

    source = read_labeled_images(table_path, "data.path", DEFAULT_OPTIONS)
    actual = {image.file: [*source.class_names, ""][image.label] for image in source.read_images()}
    paths = [str(page_path.with_name(name)) for name in ["example.png", *FILE_NAMES]]
    assert actual == dict(zip(paths, ["cat", "cat", MARKUP, '@new, "dog"', ""], strict=True))
    assert '"\'@new, ""dog"""' in table_path.read_text("utf-8")
    assert page.text_content("#save-state") == ""


def test_page_omits_images_that_were_not_reached(page, tmp_path):
    page.keyboard.type("3s")
    assert page.text_content("#save-state") == "Table not saved yet"
    with save_table(page, tmp_path).open(newline="", encoding="utf-8") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["cat", "'=1+1", ""]


def test_page_ranks_choices_and_shows_names_as_text(page):
    assert get_choices(page) == CLASS_NAMES
    page.keyboard.press("ArrowRight")
    assert get_choices(page) == [MARKUP, "cat", "=1+1"]
    assert page.text_content("#path").endswith(FILE_NAMES[1])
    assert page.locator("b, img[src=x]").count() == 0


def test_page_ranks_new_classes_by_nearest_labeled_image(page):
    type_class_name(page, "fox")
    type_class_name(page, "owl")
    assert get_choices(page)[3:] == ["owl", "fox"]
    page.keyboard.press("4")
    assert get_choices(page)[3:] == ["fox", "owl"]
    assert get_labels(page) == ["fox", "owl", "owl", ""]


def test_page_rejects_names_that_reader_would_refuse(page):
    type_class_name(page, "CAT")
    type_class_name(page, "N/A")
    assert get_labels(page) == ["cat", "", "", ""]
    assert "missing label" in page.text_content("#message")


def test_page_keeps_progress_and_undo_log_after_reload(page):
    page.keyboard.type("1s")
    page.locator("#filmstrip button").first.click()
    page.keyboard.press("3")
    page.reload()
    assert get_labels(page) == ["=1+1", "skipped", "", ""]
    assert page.text_content("#position") == "Image 3 of 4"
    page.keyboard.type("uu")
    assert get_labels(page) == ["cat", "", "", ""]
    assert page.text_content("#position") == "Image 2 of 4"


def test_page_ignores_repeats_of_held_key(page):
    for _ in range(3):
        page.keyboard.down("1")
    assert get_labels(page) == ["cat", "", "", ""]


def test_page_shows_large_image_that_zooms(page):
    image = page.locator("#image")
    assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") == 1600
    width = image.bounding_box()["width"]
    page.click("#viewport")
    assert width > 800
    assert image.bounding_box()["width"] == pytest.approx(3 * width)


def test_page_without_storage_warns_and_still_labels(page):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('blocked'); };")
    page.reload()
    assert "save before you leave" in page.text_content("#save-state")
    page.keyboard.press("1")
    assert get_labels(page)[0] == "cat"
