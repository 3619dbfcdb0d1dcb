"""Which task a column of labels is for, and the numbers that are read from it."""

import numpy as np
import pandas
import pytest
from helpers.support import for_scoring, write_classes

import jaxres
from jaxres.cli import flags

AGES = list(range(18, 80, 4))


@pytest.fixture
def read(tmp_path):
    def read(header, cells, separator=",", **options):
        for index in range(len(cells)):
            (tmp_path / f"{index}.jpg").touch()
        rows = [f"{index}.jpg{separator}{cell}" for index, cell in enumerate(cells)]
        (tmp_path / "a.csv").write_text("\n".join([f"path{separator}{header}"] * bool(header) + rows))
        return for_scoring(tmp_path / "a.csv", **options)

    return read


@pytest.mark.parametrize(
    ("header", "cells", "separator", "expected"),
    [
        ("kg", ["71.5", "80", "-1e-2", "+.5"], ",", [[71.5], [80], [-0.01], [0.5]]),
        ("", ["0.25", "3"], " ", [[0.25], [3]]),
        ("score", ["3,5", "4", "1,25"], ";", [[3.5], [4], [1.25]]),
        ("Wert", ["3,05", "4,5", "-1,5"], "\t", [[3.05], [4.5], [-1.5]]),
        ("", ["0.1 0.7", "1 0.25"], " ", [[0.1, 0.7], [1, 0.25]]),
        ("point", ['"(0.1, 0.7)"', '"[1, 0.25]"'], ",", [[0.1, 0.7], [1, 0.25]]),
        ("x,y", ["0.1,0.7", "1,0.25"], ",", [[0.1, 0.7], [1, 0.25]]),
    ],
)
def test_fractions_are_read_as_numbers(read, header, cells, separator, expected):
    found = read(header, cells, separator)
    assert (found.kind, found.labels.tolist()) == ("regression", expected)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("", range(120)),
        ("label", range(1, 201)),
        ("", [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]),
        ("class_id", AGES),
        ("age_group", [1, 2, 3]),
        ("label", ["1.0", "2.0", "10.0"]),
        ("scanner", ["1.5T", "3.0T"]),
    ],
)
def test_whole_numbers_stay_classes(read, header, cells):
    found = read(header, list(cells))
    assert (found.kind, len(found.classes)) == ("classification", len(cells))


@pytest.mark.parametrize(
    ("header", "cells"), [("age", range(100)), ("Age (years)", [30, 35, 40]), ("label", AGES), ("", AGES)]
)
def test_whole_numbers_that_could_be_either_need_the_flag(read, header, cells):
    with pytest.raises(jaxres.JaxresError, match="--task regression or --task classification"):
        read(header, list(cells))
    assert read(header, list(cells), task="Regression").labels[:, 0].tolist() == list(cells)
    assert read(header, list(cells), task="classification").classes == list(map(str, cells))


def test_a_comma_between_whole_numbers_may_part_classes(read):
    assert read("label", ["1,2", "2", "1,3", "3"], ";").kind == "multi_label"
    with pytest.raises(jaxres.JaxresError, match="could be quantities or classes"):
        read("label", ["2,1", "2", "1,3", "3"], ";")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2.5", "3.5 kg", "4.5"], "line 4: 3.5 kg"),
        ([f"{n}.5 kg" for n in range(12)], "could be quantities or classes"),
        (["1.5", "", "2.5", "NA"], "no number for line 3, line 5"),
        (["1.5", "2,5", "3.5"], "line 3: 2,5"),
        (["1,234.5", "2,000.25"], "separator of thousands"),
        (["1,234", "980", "2,500"], "separator of thousands"),
    ],
)
def test_what_is_no_number_is_named(read, cells, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        read("price", cells, ";")


def test_each_of_several_columns_has_its_kind_and_its_gaps(read):
    cells = ["1.5,1,a;b,20", ",0,b,30", "2.5,NA,,40"]
    columns = ["KG", "smiling", "tags", "age"]
    with pytest.raises(jaxres.JaxresError, match="--task age=regression"):
        read("kg,smiling,tags,age", cells, label_column=columns)
    found = read("kg,smiling,tags,age", cells, label_column=columns, task=["Age=regression"])
    expected = [
        {"kg": [1.5], "smiling": 1, "tags": [1, 1], "age": [20]},
        {"kg": [np.nan], "smiling": 0, "tags": [0, 1], "age": [30]},
        {"kg": [2.5], "smiling": -1, "tags": [-1, -1], "age": [40]},
    ]
    np.testing.assert_equal([found.target(index) for index in range(3)], expected)
    np.testing.assert_equal(found.take(np.array([False, True, True])).target(1), expected[2])
    with pytest.raises(jaxres.JaxresError, match="--task names height"):
        read("kg,smiling,tags,age", cells, label_column=columns, task={"height": "regression"})
    with pytest.raises(jaxres.JaxresError, match="NA in region, which may be a class or a missing label"):
        read("kg,region", ["1.5,EU", "2.5,NA"], label_column=["kg", "region"])


def test_chosen_columns_of_flags_can_be_one_multi_label_task(read):
    found = read("sex,a,b", ["M,1,1", "F,0,1"], label_column=["a", "b"], task="multi-label")
    assert (found.classes, found.target(1).tolist()) == (["a", "b"], [0, 1])


def test_python_data_has_several_columns_as_a_dict_a_frame_or_dict_labels():
    pixels, columns = np.zeros((3, 8, 8, 3), "u1"), {"kg": [1.5, None, 2.5], "pet": ["cat", "dog", None]}
    expected = [{"kg": [1.5], "pet": 0}, {"kg": [np.nan], "pet": 1}, {"kg": [2.5], "pet": -1}]
    for data, options in (
        ((pixels, columns), {}),
        ((pixels, pandas.DataFrame(columns)), {}),
        (
            pandas.DataFrame({"photo": list(pixels)} | columns),
            {"label_column": ["kg", "pet"], "path_column": "photo"},
        ),
        ([(pixels[i], {name: own[i] for name, own in columns.items()}) for i in range(3)], {}),
    ):
        found = for_scoring(data, **options)
        np.testing.assert_equal([found.target(index) for index in range(3)], expected)


def test_folders_named_by_number_are_quantities_only_if_asked(tmp_path):
    write_classes(tmp_path, {"1.5": 1, "20": 1})
    assert for_scoring(tmp_path).classes == ["1.5", "20"]
    assert for_scoring(tmp_path, task="regression").labels.tolist() == [[1.5], [20]]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("finetune a.csv --label-column x y --out o", {"data": "a.csv", "label_column": ["x", "y"]}),
        ("finetune --label-column x a.csv --out o", {"data": "a.csv", "label_column": ["x"]}),
        ("finetune --config c --label-column x y", {"data": None, "label_column": ["x", "y"]}),
        (
            "evaluate --label-column x run --quiet a.csv",
            {"source": "run", "data": "a.csv", "label_column": ["x"]},
        ),
        ("evaluate --task regression run a.csv", {"source": "run", "data": "a.csv", "task": ["regression"]}),
    ],
)
def test_the_flags_of_several_words_leave_data_its_own(words, expected):
    name, *rest = words.split()
    assert flags.parse(name, rest).items() >= expected.items()


PIXELS = np.zeros((40, 8, 8, 3), "u1")
POINTS = [(index, 39 - index) for index in range(40)]


@pytest.mark.parametrize(
    ("header", "cells", "options", "message"),
    [
        ("x,y", [f"{x},{y}" for x, y in POINTS], {"label_column": ["x", "y"]}, "--task x=regression"),
        ("label", [f"{x} {y}" for x, y in POINTS], {}, "--task regression or --task multi-label"),
        ("age", [*range(18, 90), "90+"], {}, "--task regression"),
        ("age", [*range(18, 90), "90+"], {"task": "regression"}, "line 74: 90\\+"),
        ("price", ["1\xa0200", "2\xa0345"], {"task": "regression"}, "separator of thousands"),
        ("weight", ["72 kg", "80 kg", "64 kg"], {}, "--task regression"),
        ("weight", ["72 kg", "80 kg", "64 kg"], {"task": "regression"}, "leave out any units"),
    ],
)
def test_points_and_ages_never_become_classes_unasked(read, header, cells, options, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        read(header, cells, **options)


@pytest.mark.parametrize(
    "data",
    [
        (PIXELS, POINTS),
        (PIXELS, pandas.Series(range(1, 41), name="age")),
        [(PIXELS, np.float32(range(20, 60)))],
    ],
    ids=["points", "series", "batches"],
)
def test_nor_do_they_from_python(data):
    with pytest.raises(jaxres.JaxresError, match="could be quantities or classes"):
        for_scoring(data)


def test_a_point_in_whole_pixels_is_two_numbers(read):
    assert read("point", ['"25,141"', '"7,3"'], task="regression").labels.tolist() == [[25, 141], [7, 3]]
    frame = pandas.DataFrame({"path": list(PIXELS[:2]), "x": [0.5, 1], "y": [2, 3.5]})
    assert for_scoring(frame).labels.tolist() == [[0.5, 2], [1, 3.5]]


def test_every_mark_of_a_missing_label(read):
    columns = {
        "masked": np.ma.masked_equal([1.5, -999, 2.5], -999),
        "asked": [1.5, "?", 2.5],
        "numbered": [0, -1, 1],
        "flags": np.array([[1, 1], [np.nan, np.nan], [0, 1]]),
        "no or yes": [1, -1, 1],
        "unused": [1, 2, 3],
    }
    found = for_scoring((PIXELS[:3], columns), label_column=list(columns)[:-1])
    missing = {"masked": [np.nan], "asked": [np.nan], "numbered": -1, "flags": [-1, -1], "no or yes": 0}
    np.testing.assert_equal(found.target(1), missing)
    tags = read("kg,tags", ["1.5,a;b", "2.5,[]", "3.5,"], label_column=["kg", "tags"])
    assert [tags.target(index)["tags"].tolist() for index in range(3)] == [[1, 1], [0, 0], [-1, -1]]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (list("AaBb") * 3, {"A": 3, "B": 3, "a": 3, "b": 3}),
        (["A", "a"] * 3 + ["Z"] + ["z"] * 30, {"A": 3, "a": 3, "Z": 1, "z": 30}),
        (["Cat"] + ["cat"] * 500 + ["dog"], {"cat": 501, "dog": 1}),
        (["a"] + ["A", "B"] * 30, {"A": 31, "B": 30}),
        (["hot\xa0dog", "hot dog\xa0", "hot  dog", "\u200bcat", "cat"], {"cat": 2, "hot dog": 3}),
        (["True", "TRUE", "False"] * 2, {"False": 2, "True": 4}),
    ],
)
def test_letter_case_tells_letters_apart_and_a_slip_is_no_class(read, cells, expected):
    found = read("label", cells)
    assert dict(zip(found.classes, found.counts(), strict=True)) == expected


def test_two_common_spellings_of_a_word_are_a_question(read):
    with pytest.raises(
        jaxres.JaxresError, match=r"cat \(4\) and Cat \(3\), which differ only in letter case"
    ):
        read("label", ["cat"] * 4 + ["Cat"] * 3 + ["dog"])


@pytest.mark.parametrize(
    "bins",
    [
        ["(0, 10]", "(10, 20]"],
        ["(-1, 0]", "(0, 1]"],
        ["(0,5; 1,5]", "(1,5; 2,5]"],
        ["[0.0, 0.5)", "[0.5, 1.0]"],
        ["[0.5, 1.5]", "[1.5, 2.5]"],
        ["(0, 2)", "(4, 6)", "(8, 12)"],
    ],
)
def test_a_bin_is_one_class(read, bins):
    found = read("age", bins * 2, "\t")
    assert (found.kind, found.classes) == ("classification", bins)


@pytest.mark.parametrize("mark", ["-1", "NA", "?"])
def test_a_class_that_may_mark_a_missing_label_is_a_question(read, mark):
    with pytest.raises(jaxres.JaxresError, match=r"class or a missing label.*--task classification"):
        read("label", ["0", "1", mark])
    assert mark in read("label", ["0", "1", mark], task="classification").classes


def test_half_steps_with_a_comma_are_no_pairs_of_classes(read):
    cells = ["1", "1,5", "2", "2,5", "4,5", "5"]
    with pytest.raises(jaxres.JaxresError, match="--task regression or --task multi-label"):
        read("Note", cells, ";")
    assert read("Note", cells, ";", task="regression").labels[:, 0].tolist() == [1, 1.5, 2, 2.5, 4.5, 5]


def test_whole_numbers_with_a_loss_of_ones_own_are_a_question(tiny, tmp_path):
    with pytest.raises(jaxres.JaxresError, match="--task regression or --task classification"):
        jaxres.finetune(tiny, (PIXELS, np.arange(40)), loss=lambda x, y: abs(x[:, 0] - y), out=tmp_path)
