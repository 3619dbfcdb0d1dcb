"""Labels in JSON lines, Parquet, and the tables that Hugging Face and Roboflow put in a folder."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from helpers.support import for_scoring, splits, write_classes

import jaxres


def write(root, **texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def examples(dataset):
    """Each image's contents, and its classes."""
    rows = dataset.with_label_rows().labels
    return {
        dataset.fetch(name).decode(): " ".join(dataset.classes[label] for label in row if label >= 0)
        for name, row in zip(dataset.names, rows, strict=True)
    }


def by_part(data, **options):
    return {part: examples(own) for part, own in splits(data, **options).items()}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


ROWS = [{"file_name": "1.jpg", "label": "cat"}, {"label": "dog", "file_name": "2.jpg"}]
PICTURES = {"1.jpg": "one", "2.jpg": "two"}
TABLES = {
    "metadata.jsonl": lines(*ROWS),
    "metadata.csv": "file_name,label\n1.jpg,cat\n2.jpg,dog\n",
    "_classes.csv": "filename, cat, dog\n1.jpg, 1, 0\n2.jpg, 0, 1\n",
}
EXPECTED = {"one": "cat", "two": "dog"}


@pytest.mark.parametrize("name", TABLES)
def test_a_folders_table_gives_its_labels(tmp_path, name):
    for part in ("train", "valid"):
        write(tmp_path / part, **PICTURES, **{name: TABLES[name]})
    write(tmp_path / "test", **PICTURES)
    assert by_part(tmp_path) == {"train": EXPECTED, "val": EXPECTED}
    assert by_part(tmp_path / "train") == by_part(tmp_path / "train" / name) == {"": EXPECTED}
    assert for_scoring(tmp_path).kind == "classification"
    (tmp_path / "valid" / name).unlink()
    with pytest.raises(jaxres.JaxresError, match=f"valid has no {name}"):
        splits(tmp_path)


def test_the_parts_tables_decide_the_task_together(tmp_path):
    write(tmp_path / "train", **PICTURES, **{"_classes.csv": "filename, 0, 1\n1.jpg, 1, 0\n2.jpg, 0, 1\n"})
    write(tmp_path / "test", **PICTURES, **{"_classes.csv": "filename, 1, 0\n1.jpg, 1, 1\n2.jpg, 0, 1\n"})
    assert by_part(tmp_path) == {"train": {"one": "0", "two": "1"}, "test": {"one": "0 1", "two": "0"}}
    assert splits(tmp_path)["train"].kind == "multi_label"


def test_one_table_for_all_parts_keeps_them_apart(tmp_path):
    table = "file_name,label\ntrain/1.jpg,cat\ntest/2.jpg,dog\n"
    write(tmp_path, **{"train/1.jpg": "one", "test/2.jpg": "two", "metadata.csv": table})
    assert by_part(tmp_path) == {"train": {"one": "cat"}, "test": {"two": "dog"}}


def test_captions_beside_class_folders_are_no_labels(tmp_path):
    write(tmp_path, **{"cat/1.jpg": "one", "dog/2.jpg": "two"})
    write(tmp_path, **{"metadata.jsonl": lines({"file_name": "cat/1.jpg", "text": "On a mat"})})
    assert by_part(tmp_path) == {"": EXPECTED}


def test_json_has_arrays_lists_and_numbers(tmp_path):
    rows = [{"image": "1.jpg", "tags": ["a b", "c"], "kg": 1.5}, {"image": "2.jpg", "tags": [], "kg": 2}]
    write(tmp_path, **PICTURES, **{"a.json": json.dumps(rows, indent=1), "b.jsonl": lines(*rows) + "{oops"})
    assert by_part(tmp_path / "a.json") == {"": {"one": "a b c", "two": ""}}
    assert for_scoring(tmp_path / "a.json", label_column="kg").labels.tolist() == [[1.5], [2]]
    with pytest.raises(jaxres.JaxresError, match=r"Line 3 of .* is not valid JSON"):
        splits(tmp_path / "b.jsonl")


@pytest.mark.parametrize(
    ("pictures", "name"),
    [
        (["train2017", "val2017"], "annotations/instances_val2017.json"),
        (["train", "valid"], "train/_annotations.coco.json"),
        (["images"], "result.json"),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_coco_is_refused_by_name(tmp_path, pictures, name, indent):
    write_classes(tmp_path, dict.fromkeys(pictures, 1))
    write(tmp_path, **{name: json.dumps({"images": [{"id": 1}], "annotations": []}, indent=indent)})
    for data in (tmp_path, tmp_path / name):
        with pytest.raises(jaxres.JaxresError, match="COCO's JSON format"):
            splits(data)


def test_another_table_in_a_folder_without_classes_is_named(tmp_path):
    with pytest.raises(jaxres.JaxresError, match=r"Give the table of labels as DATA, as in .*labels\.csv"):
        splits(write(tmp_path, **{"images/1.jpg": "", "labels.csv": ""}))


def write_parquet(path, contents, labels, names=("dog", "cat", "fox"), **columns):
    """As Hugging Face's datasets writes images with a ClassLabel."""
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pyarrow.table(
        {"image": [{"bytes": own, "path": "x.png"} for own in contents], "label": labels, **columns},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=2)
    return path


def test_parquet_has_its_images_class_names_parts_and_groups(tmp_path):
    write_parquet(
        tmp_path / "data/train-00000-of-00002.parquet", [b"a", b"bb", b"c"], [1, 0, 1], patient_id=[1, 1, 2]
    )
    write_parquet(tmp_path / "data/train-00001-of-00002.parquet", [b"d"], [2], patient_id=[2])
    write_parquet(tmp_path / "data/validation-00000-of-00001.parquet", [b"e"], [0], patient_id=[3])
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [b"f"], [-1], patient_id=[4])
    assert by_part(tmp_path) == {
        "train": {"a": "cat", "bb": "dog", "c": "cat", "d": "fox"},
        "val": {"e": "dog"},
    }
    train = splits(tmp_path / "data")["train"]
    assert (train.classes, train.groups.tolist()) == (["dog", "cat", "fox"], ["1", "1", "2", "2"])
    assert [train.fetch(name) for name in train.names[::-1]] == [b"d", b"c", b"bb", b"a"]

    write_parquet(tmp_path / "data/extra-00000-of-00001.parquet", [b"g"], [0])
    with pytest.raises(jaxres.JaxresError, match=r"which part of .* is in data/extra"):
        splits(tmp_path)


def test_parquet_scores_as_the_same_folders_do(photos, tiny, tmp_path):
    model, paths = jaxres.replace_head(tiny, ["blue", "green", "red"]), sorted(photos.glob("val/*/*.png"))
    names = ["red", "blue", "green"]
    labels = [names.index(path.parent.name) for path in paths]
    file = write_parquet(tmp_path / "a.parquet", [path.read_bytes() for path in paths], labels, names)
    found, expected = jaxres.evaluate(model, file), jaxres.evaluate(model, photos / "val")
    assert (found["count"], found["loss"]) == (12, pytest.approx(expected["loss"], rel=1e-6))


def test_parquet_may_list_paths_and_a_broken_file_is_named(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), write(tmp_path, **PICTURES) / "a.parquet")
    assert by_part(tmp_path / "a.parquet") == {"": EXPECTED}
    with pytest.raises(jaxres.JaxresError, match=r"Cannot read .*b\.parquet as Parquet"):
        splits(write(tmp_path, **{"b.parquet": "version https://git-lfs"}) / "b.parquet")
