"""What each column of a table is taken for: files, labels, parts or groups."""

import numpy as np
import pandas
import pytest
from helpers.support import splits
from PIL import Image

import jaxres
from jaxres.data.sources.opening import open_data
from jaxres.settings import DataOptions
from jaxres.tasks.parsing import LabelParser


@pytest.fixture
def read(tmp_path):
    """Reads a table whose rows are these cells, with `{i}` for the number of the row's image."""
    (tmp_path / "images").mkdir()

    def read(header, rows, **options):
        for index in range(len(rows)):
            (tmp_path / f"images/IMG{index}.jpg").write_text(str(index))
        lines = [row.format(i=index, file=f"IMG{index}.jpg") for index, row in enumerate(rows)]
        (tmp_path / "a.csv").write_text("\n".join([header, *lines]))
        found = splits(tmp_path / "a.csv", **options)
        return found.get("", found)

    return read


def numbers(dataset):
    return [int(dataset.fetch(name)) for name in dataset.names]


def members(dataset):
    """The images of each group."""
    pairs = list(zip(numbers(dataset), dataset.groups, strict=True))
    return sorted([i for i, own in pairs if own == group] for group in set(dataset.groups) - {""})


LESIONS = [f"L{i // 2},IMG{{i}},{('nv', 'mel')[i // 2 % 2]},{30 + i}.5" for i in range(6)]


def test_the_path_is_the_column_of_files_and_lesions_are_groups(read, capsys):
    with pytest.raises(jaxres.JaxresError, match="could be the labels: dx, age"):
        read("lesion_id,image_id,dx,age", LESIONS)
    found = read("lesion_id,image_id,dx,age", LESIONS, label_column="dx")
    assert (numbers(found), members(found)) == (list(range(6)), [[0, 1], [2, 3], [4, 5]])
    said = capsys.readouterr().err
    assert "images in image_id; labels in dx; not used: age" in said
    assert "share their lesion_id belong together: 3 groups of up to 2" in said


@pytest.mark.parametrize(
    "options",
    [{"label_column": "age"}, {"label_column": ["dx", "age"]}, {"label_column": "dx", "multi_label": True}],
)
def test_groups_stay_with_every_kind_of_label(read, options):
    found = read("lesion_id,image_id,dx,age", LESIONS, **options)
    assert members(found.take(np.arange(6) != 2).for_training()) == [[0, 1], [3], [4, 5]]


def test_groups_stay_with_joined_lines(read):
    rows = ["IMG0.jpg,a,P1", "IMG0.jpg,b,P1", "IMG1.jpg,a,P2", "IMG2.jpg,b,P1"]
    assert members(read("path,label,patient", rows, multi_label=True)) == [[0, 2], [1]]


def test_images_that_share_any_group_column_are_together(read):
    ids = ["P1,L1", "P1,L2", ",L2", "P2,", "p2,L3", "unknown,", ",NA", ",L4", "P3,L5", "P4,L6"]
    found = read("path,label,PatientID,lesion_id", [f"{{file}},{i % 2},{own}" for i, own in enumerate(ids)])
    assert members(found) == [[0, 1, 2], [3, 4], [7], [8], [9]]
    alone = read("path,label,patient_id", ["{file},0,P2", "{file},0,P9", "{file},1,P1"])
    assert alone.groups[[0, 2]].tolist() == found.groups[[3, 0]].tolist()


@pytest.mark.parametrize(
    "name",
    ["Patient ID", "anon_subject_no", "StudyInstanceUID", "SUBJECTID", "study", "mouse_id", "pat_idx", "MRN"],
)
def test_the_usual_names_of_groups(read, name):
    found = read(f"path,label,{name}", [f"{{file}},{i % 2},{i // 2}" for i in range(6)])
    assert members(found) == [[0, 1], [2, 3], [4, 5]]


def test_groups_stay_with_masks(tmp_path):
    for index in range(3):
        for name in (f"{index}.jpg", f"{index}_mask.png"):
            Image.fromarray(np.eye(8, dtype="u1")).save(tmp_path / name)
    rows = [f"{index}.jpg,{index}_mask.png,P{index // 2}" for index in range(3)]
    (tmp_path / "a.csv").write_text("\n".join(["image,mask,patient_id", *rows]))
    found = splits(tmp_path / "a.csv")[""]
    assert (found.kind, found.take(np.arange(3) > 0).groups.tolist()) == ("segmentation", ["p0", "p1"])


def test_the_flag_names_groups_or_turns_them_off(read):
    rows = [f"{{file}},{i % 2},P{i // 2},{'north' if i < 4 else 'south'}" for i in range(6)]
    assert members(read("path,label,patient,site", rows, group_column="site")) == [[0, 1, 2, 3], [4, 5]]
    assert read("path,label,patient,site", rows, group_column="none").groups is None
    with pytest.raises(jaxres.JaxresError, match=r"Did you mean 'site'.*--group-column"):
        read("path,label,patient,site", rows, group_column="sites")


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("subject_id", "1 2 1 2 3 3"),
        ("label,age_group_id", "0,1 1,1 0,2 1,2 0,3 1,3"),
        ("label,lesion", "0,mole 1,mole 0,wart 1,wart 0,scar 1,scar"),
        ("name,subject_id", "Al,1 Bo,2 Al,1 Bo,2 Cy,3 Cy,3"),
        ("label,study_id", "0,S1 1,S1 0,S1 1,S1 0,S1 1,S1"),
    ],
)
def test_labels_and_kinds_of_thing_are_no_groups(read, header, cells):
    assert read(f"path,{header}", ["{file}," + own for own in cells.split()]).groups is None


def test_group_columns_that_join_everything_are_a_question(read):
    with pytest.raises(jaxres.JaxresError, match=r"join 8 of the 8 images into one.*--group-column"):
        read("path,label,patient_id,study_id", [f"{{file}},{i % 3},P{i // 2},{i % 2}" for i in range(8)])


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,image_id,label", "{n},IMG{{i}},{n}"),
        ("original,id,label", "DSC{{i}}.JPG,IMG{{i}},{n}"),
        ("mask,image,label", "IMG{n}.jpg,{{file}},{n}"),
    ],
)
def test_other_ids_and_files_are_not_the_images(read, header, row):
    assert numbers(read(header, [row.format(n=2 - i) for i in range(3)])) == [0, 1, 2]


def test_two_columns_of_images_are_a_question(read):
    rows = [f"IMG{i}.jpg,IMG{3 - i}.jpg,{i % 2}" for i in range(4)]
    with pytest.raises(jaxres.JaxresError, match=r"several columns of files: left, right.*--path-column"):
        read("left,right,label", rows)
    assert numbers(read("left,right,label", rows, path_column="right")) == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("split", "train dev test", "train val test"),
        ("Set", "TRAIN Validate Testing", "train val test"),
        ("which", "training eval test", "train val test"),
        ("which", "train dev eval", "train val test"),
        ("subset", "train hold-out train", "train test train"),
        ("phase", "train_set val_set Train", "train val train"),
        ("is_test", "0 1 0", "train test train"),
        ("is_training_image", "1 0 1", "train test train"),
    ],
)
def test_parts_under_any_usual_name_are_kept(read, header, cells, expected):
    found = read(f"path,label,{header}", [f"{{file}},{i % 2},{own}" for i, own in enumerate(cells.split())])
    part_of = {index: part for part, own in found.items() for index in numbers(own)}
    assert [part_of[index] for index in range(3)] == expected.split()


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("split", ["train", "tset", "test"], "line 3: tset"),
        ("which", ["train", "extra", "test"], "line 3: extra"),
        ("split", ["0", "1", "2"], "line 2: 0"),
        ("split", ["train", "", "test"], r"line 3: \(empty\).*--skip-missing"),
        ("split", ["train", "val", "test", "holdout"], "more parts than train, val and test"),
        ("fold1,fold2", ["train,test", "test,train"], "several columns of splits"),
    ],
)
def test_a_column_of_splits_is_never_dropped(read, header, cells, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        read(f"path,label,{header}", [f"{{file}},{i % 2},{own}" for i, own in enumerate(cells)])


def test_every_row_counts_in_finding_the_splits(read):
    rows = [f"IMG0.jpg,a,{own}" for own in [""] * 600 + ["train", "test", "test"]]
    found = read("path,label,which", rows, skip_missing=True)
    assert {part: len(own) for part, own in found.items()} == {"train": 1, "test": 2}


def test_a_class_called_train_is_no_split(read):
    assert read("path,vehicle", ["{file},train", "{file},bus"]).classes == ["bus", "train"]
    assert len(read("path,label,mode", ["{file},a,train", "{file},b,bus", "{file},a,car"])) == 3
    assert read("path,bus,train", ["{file},1,0", "{file},0,1"]).classes == ["bus", "train"]


@pytest.mark.parametrize("mark", ["", "-1", "?"])
def test_a_test_part_without_labels_is_left_out(read, mark, capsys):
    found = read("path,label,split", ["{file},0,train", "{file},1,train", f"{{file}},{mark},test"])
    assert (list(found), found["train"].classes) == (["train"], ["0", "1"])
    assert "1 test images" in capsys.readouterr().err


def test_a_frames_parts_and_groups_are_kept():
    columns = {"label": list("abab"), "patient_id": [7, 7, 8, 9], "split": ["train", "train", "dev", "test"]}
    pictures = [bytes([48 + index]) for index in range(4)]
    for data in (
        pandas.DataFrame({"image": pictures} | columns, index=[3, 1, 2, 0]),
        (pictures, columns),
        [{"image": pictures[i]} | {name: own[i] for name, own in columns.items()} for i in range(4)],
    ):
        found = splits(data)
        assert {part: members(own) for part, own in found.items()} == {
            "train": [[0, 1]],
            "val": [[2]],
            "test": [[3]],
        }
        assert found["train"].classes == ["a", "b"]
    assert splits((pictures, {"subject_id": [1, 1, 2, 2], "smiling": list("abab")}))[""].kind == "heads"


FINDINGS = ["M,1.0,,-1.0", "F,0.0,-1.0,1.0", "F,-1.0,1.0,0.0", "M,,0.0,"]


def test_a_finding_that_is_blank_or_uncertain_has_no_loss(read, capsys):
    expected = [
        {"A": 1, "B": -1, "C": -1},
        {"A": 0, "B": -1, "C": 1},
        {"A": -1, "B": 1, "C": 0},
        {"A": -1, "B": 0, "C": -1},
    ]
    for found in (
        read("Path,Sex,A,B,C", ["{file}," + row for row in FINDINGS], label_column=["A", "B", "C"]),
        read("Path,A,B,C", ["{file}" + row[1:] for row in FINDINGS]),
    ):
        assert [found.target(index) for index in range(4)] == expected
    assert "-1 beside 0 is a missing label" in capsys.readouterr().err


def test_findings_as_one_task_state_what_a_blank_means(read, capsys, tmp_path, tiny):
    rows = ["{file}," + row for row in FINDINGS]
    expected = [[1, 0, 0], [0, 0, 1], [0, 1, 0], [0, 0, 0]]
    found = read("Path,Sex,A,B,C", rows, label_column=["A", "B", "C"], multi_label=True)
    assert [found.target(index).tolist() for index in range(4)] == expected
    assert "an empty cell or -1 means that it is absent" in capsys.readouterr().err
    parser = LabelParser(
        DataOptions(), model=jaxres.replace_head(tiny, list("ABC")).replace(multi_label=True)
    )
    again = open_data(tmp_path / "a.csv", parser.options, parser)[""]()
    assert [again.target(index).tolist() for index in range(4)] == expected


def test_minus_one_without_any_zero_means_no(read):
    found = read("path,Bald,Smiling", ["{file},1,1", "{file},-1,1", "{file},-1,-1"])
    assert [found.target(index).tolist() for index in range(3)] == [[1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("path,label", "{file},3,5", "more cells than its header"),
        ("path,x,y,w,h", "{file},.1,.2,.3,.4", "could be the labels: x, y, w, h"),
        ("path,label,patient_id", "{file},,P{i}", "label is empty"),
        ("path,patient_id,split", "{file},P{i},train", "no labels"),
        ("path,cat,dog\n,-,-", "{file},1,0", "could be the labels: cat, dog"),
        ("path,text", "{file},A cat on a mat", "captions"),
    ],
)
def test_no_column_is_taken_or_dropped_on_a_guess(read, header, row, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        read(header, [row] * 3)


def test_an_image_under_two_classes_is_a_question(read):
    rows = ["IMG0.jpg,a", "IMG0.jpg,b", "IMG1.jpg,a"]
    with pytest.raises(jaxres.JaxresError, match="Pass --multi-label"):
        read("path,label", rows)
    assert numbers(read("path,label", rows, multi_label=False)) == [0, 0, 1]
