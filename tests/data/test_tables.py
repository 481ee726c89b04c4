"""Label tables as spreadsheets and labeling tools save them, and the tables the package writes."""

import json
import os
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.data.sources.reader import open_source
from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import ImageSplit
from plml_tf.errors import UserError
from plml_tf.utils.spreadsheets import escape_formula, unescape_formula
from tests.file_trees import create_files

CLEAN = "path,label\nx/a.png,007\nx/b b.png,cat\nc.JPG,é 字\nd.png,\n"
CLEAN_LABELS = {"d.png": None, "x/a.png": "007", "x/b b.png": "cat", "c.JPG": "é 字"}
PETS = {"a.jpg": "cat", "b.jpg": "dog"}


def open_table(directory, content, name="labels.csv", **options):
    if content is not None:
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return open_source(str(directory / name), options=ReaderOptions(**options))


def read_labels(directory, *arguments, **options):
    source = open_table(directory, *arguments, **options)
    names = [*source.class_names, None]
    return {
        os.path.relpath(image.file, directory): names[image.label] for image in source.read_images()
    }


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("path,label", "PATH,Label"),
        CLEAN.replace("path,label", "Datei,Art"),
        CLEAN.replace("path,label\n", ""),
        "My birds, 2024,\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace(",", " , ").replace("\n", " \n "),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("d.png,", "d.png") + "path,label\n./x/a.png,007\nc.JPG,\n",
        CLEAN.replace("a.png", "a").replace("b.png", "b"),
        CLEAN.replace("a.png", "a").replace("path,label\n", ""),
        CLEAN.replace(".png", "").replace(".JPG", "").replace("path,label", "id,breed"),
        CLEAN.replace(".png", "").replace(".JPG", "").replace("path,label", "Bild,Art"),
        'label,note,path\n007,"a,\nb",x/a.png\ncat,,x/b b.png\né 字,,c.JPG\n,,d.png',
        "id,stem,label\n1,x/a,007\n2,x/b b,cat\n3,c,é 字\n4,d,",
        ",file,species\n0,x/a.png,007\n1,x/b b.png,cat\n2,c.JPG,é 字\n3,d.png,",
        "filename, 007, cat, é 字\nx/a.png, 1, 0, 0\nx/b b.png,0,1,0\nc.JPG,0,0,1\nd.png,0,0,0",
    ],
)
def test_table_variant_gives_the_clean_result(tmp_path, content):
    create_files(tmp_path, CLEAN_LABELS)
    assert list(read_labels(tmp_path, content).items()) == list(CLEAN_LABELS.items())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@given(label=st.text("éüßñøÀç€œ", min_size=1, max_size=4))
def test_table_text_is_decoded(tmp_path_factory, encoding, label):
    content = f"a.png,x{label}".encode(encoding)
    assert read_labels(tmp_path_factory.mktemp("table"), content) == {"a.png": f"x{label}"}


def test_table_with_semicolons_keeps_commas(tmp_path):
    actual = read_labels(tmp_path, "a,1.png;cat, big\nb.png;dog")
    assert actual == {"a,1.png": "cat, big", "b.png": "dog"}


def test_workbook_is_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("labels")
    workbook.active.append(["Instructions", "none"])
    for row in [["Title"], ["path", "label"], ["a.png", 7], ["b.png", 1.0], ["c.png", "cat"]]:
        sheet.append(row)
    sheet["A6"], sheet["B3"].number_format = "d.png", "000"
    sheet.merge_cells("B5:B6")
    workbook.save(tmp_path / "labels.xlsx")
    actual = read_labels(tmp_path, None, "labels.xlsx")
    assert actual == {"a.png": "007", "b.png": "1", "c.png": "cat", "d.png": "cat"}


@pytest.mark.parametrize("export_format", ["csv", "json", "min.json"])
@pytest.mark.parametrize(
    "prefix",
    ["/data/upload/1/0a1b2c3d-", "/data/local-files/?d=set/my%20photos/", "s3://bucket/my photos/"],
)
def test_label_studio_export_gives_the_clean_result(tmp_path, export_format, prefix):
    labels = PETS | {"c.jpg": None}
    expected = {f"my photos/{name}": label for name, label in labels.items()}
    create_files(tmp_path, expected)
    tasks, records = [], []
    for index, (name, label) in enumerate(labels.items()):
        results = [{"type": "choices", "value": {"choices": [label]}}] if label else []
        cancelled = {"was_cancelled": True, "result": [{"value": {"choices": ["fox"]}}]}
        annotations = [{"result": results}, cancelled]
        tasks.append({"id": index, "data": {"image": prefix + name}, "annotations": annotations})
        records.append({"annotator": 1, "id": index, "image": prefix + name, "pet": label or ""})
    lines = [",".join(map(str, row)) for row in [records[0], *(r.values() for r in records)]]
    content = {"csv": "\n".join(lines), "json": json.dumps(tasks), "min.json": json.dumps(records)}
    assert read_labels(tmp_path, content[export_format], f"labels.{export_format}") == expected


def test_kaggle_ids_refer_to_the_directory_of_their_split(tmp_path):
    create_files(tmp_path, ["train/1.jpg", "train/2.png", "test/1.jpg", "test/3.jpg"])
    actual = read_labels(tmp_path, "id,label\n1,cat\n2,dog\n3,dog", "train.csv")
    assert actual == {"train/1.jpg": "cat", "train/2.png": "dog", "3": "dog"}
    with pytest.raises(UserError, match="matches several files"):
        read_labels(tmp_path, "id,label\n1,cat")


def test_table_paths_match_other_unicode_forms_and_keep_a_tilde(tmp_path):
    names = ["e\u0301te\u0301/cafe\u0301.jpg", "~tmp.jpg"]
    create_files(tmp_path, names)
    source = open_table(tmp_path, "\xe9t\xe9/caf\xe9.jpg,a\n~tmp.jpg,b")
    assert [
        Path(i.file).samefile(tmp_path / n)
        for i, n in zip(source.read_images(), names, strict=True)
    ] == [True] * 2


def test_missing_file_is_not_replaced_by_one_of_the_same_name(tmp_path):
    create_files(tmp_path, ["a.jpg", "backup/b.jpg"])
    assert read_labels(tmp_path, "a.jpg,cat\nb.jpg,dog") == PETS


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["1", "1.0", "2.0", "\uff12"], {}, ["1", "1", "2", "2"]),
        (["007", "7", "1.0", "1.5"], {}, ["007", "7", "1.0", "1.5"]),
        (["caf\xe9", "cafe\u0301", "a\xa0b", "a b"], {}, ["caf\xe9", "caf\xe9", "a b", "a b"]),
        (["Cat", "cat", "Dog"], {"label_case": "merge"}, ["cat", "cat", "Dog"]),
        (["Cat", "cat"], {"label_case": "distinct"}, ["Cat", "cat"]),
        (["NA", "#N/A", "none"], {"missing_labels": "unlabeled"}, [None, None, "none"]),
        (["NA", "EU"], {"missing_labels": "class"}, ["NA", "EU"]),
    ],
)
def test_label_spellings_map_to_classes(tmp_path, labels, options, expected):
    content = "".join(f"{index}.png,{label}\n" for index, label in enumerate(labels))
    actual = read_labels(tmp_path, content, **options)
    assert [actual[f"{index}.png"] for index in range(len(labels))] == expected


@pytest.mark.parametrize(
    "content",
    [
        "path,label,split\na.png,cat,Train\nb.png,cat,valid\nc.png,cat,test\nd.png,,test",
        "train/a.png,cat\nval/b.png,cat\ntest/c.png,cat",
    ],
)
def test_table_splits_come_from_a_column_or_the_paths(tmp_path, content):
    actual = {
        Path(image.file).stem: image.split for image in open_table(tmp_path, content).read_images()
    }
    assert actual == dict(zip("abc", ImageSplit, strict=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "x\\a.png,7\n", "two labels: '007' and '7'"),
        (CLEAN + ",cat\n", "Row 6 .* has no path"),
        (CLEAN + "e.png,cat, big\n", "Row 6 .* more cells than the header"),
        (CLEAN + "e.png,Cat\n", r"'cat' \(row 3 .*'Cat' \(row 6 .*data.label_case=merge"),
        *(
            (f"{CLEAN}e.png,{word}\n", rf"'{word}' \(row 6 .*data.missing_labels=unlabeled")
            for word in ("NA", "nan", "#N/A", "None", "none of these")
        ),
        (CLEAN.replace(",cat", ',"cat'), "Row 3 .* unclosed quote"),
        (CLEAN + 'e.png,"cat', "Row 6 .* unclosed quote"),
        ('path,label,note\na.png,x,"so\nb.png,y,\nc.png,y,"so\n', "Row 2 .* unclosed quote"),
        ("gone,cat\na.png,cat\n", "Row 1 .* has a label, and names no image"),
        ("a.png,cat,1\nb.png,dog,2\n", "several columns that could be the label"),
        ("id,filename\n0,a.jpg\n1,b.jpg\n", "no column for the label"),
        ("0,a.jpg\n1,b.jpg\n", "no column for the label"),
        ("filename,cat,dog\na.jpg,1,1\n", "Row 2 .* several labels: cat, dog"),
        ('image,choice\na.jpg,"{""choices"": [""a"", ""b""]}"', "Row 2 .* must have one label"),
        ("path,label,split\na.png,x,train\nb.png,x,tset", "Row 3 .* the split 'tset'"),
        ("path,label,note\na.png,,old\n", "has no labeled image"),
        ("<!doctype html>", "names no image"),
        ("", "names no image"),
    ],
)
def test_ambiguous_table_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.json", "list of records"),
        ("a.xlsx", "not a readable Excel"),
        ("a.zip", "unpack it"),
        ("a.xls", r"no table\. "),
    ],
)
def test_unreadable_table_is_refused_with_its_cause(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path, '{"images": []}', name)


def test_unlabeled_directory_repeats_no_row_of_the_table(tmp_path):
    create_files(tmp_path, ["photos/a.png", "photos/b.png", "photos/c.png"])
    (tmp_path / "link").symlink_to("photos")
    (tmp_path / "labels.csv").write_text("photos/a.png,cat\nphotos/b.png,\n")
    source = open_source(str(tmp_path / "labels.csv"), str(tmp_path / "link"))
    actual = sorted((Path(image.file).name, image.label) for image in source.read_images())
    assert actual == [("a.png", 0), ("b.png", -1), ("c.png", -1)]


def test_legacy_reader_keeps_the_labels_of_format_2(tmp_path):
    content = "path,label\na,cat\nb.png,NA\nc.png,1.0\nd.png,1\ne.png,\n"
    actual = read_labels(tmp_path, content, is_legacy=True)
    assert list(actual.items()) == [
        ("e.png", None),
        ("d.png", "1"),
        ("c.png", "1.0"),
        ("b.png", "NA"),
    ]


def test_escape_formula_changes_only_formulas():
    for formula in ("=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1", " =1"):
        assert escape_formula(formula) == f"'{formula}"
    for text in ("cat", "007", "-5", "+1.5", "a=b", "<b>x", "-", "'tis"):
        assert escape_formula(text) == text


@given(st.text("=+-@ \t1a.", max_size=5))
def test_unescape_formula_inverts_escape_formula(cell):
    assert unescape_formula(escape_formula(cell)) == cell
