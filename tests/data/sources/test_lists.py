"""List files, CSV and TSV, as people really save them."""

import pytest
from helpers.support import splits

import jaxres

FILES = ["cats/1.jpg", "cats/a b.JPG", "dögs/2.png"]
ROWS = list(zip(FILES, ["cat", "cat", "hot dog"], strict=True))


def table(separator, header=None, form="{0}{s}{1}"):
    lines = [form.format(*row, s=separator, i=i) for i, row in enumerate(ROWS)]
    return "\n".join([header] * bool(header) + lines) + "\n"


SAVED = {
    "list": table(" ").encode(),
    "list with a comment, empty lines and runs of spaces": ("# My list\n\n" + table("   ") + "\n\n").encode(),
    "list with quotes": table(" ", form='"{0}" {1}').encode(),
    "csv": table(",", "path,label").encode(),
    "no header": table(",").encode(),
    "tsv": table("\t", "File Name\tClass").encode(),
    "spaces after commas": table(", ", "path, label").encode(),
    "label first": table(",", "LABEL,Image", "{1},{0}").encode(),
    "pandas' index": table(",", ",file,animal", "{i},{0},{1}").encode(),
    "other columns": table(",", "id,path,width,label", "{i},{0},640,{1}").encode(),
    "Excel's UTF-8": table(",", "path,label").replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": table("\t", "path\tlabel").replace("\n", "\r\n").encode("utf-16"),
    "German Excel": ("sep=;\n" + table(";", "Datei;Tier")).replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": table(",", "path,label").replace("\n", "\r").encode(),
    "title and empty rows": (
        "My animals,,\n,,\n" + table(",", "path,label,", "{0},{1},").replace("\n", "\n,,\n")
    ).encode(),
    "title of two cells": ("Exported,2026\n" + table(",", "path,label")).encode(),
    "backslashes": table(",").replace("/", "\\").encode(),
    "quoted": table(",", '"path","label"', '"{0}","{1}"').encode(),
    "another case": table(",").replace("JPG,cat", "jpg,Cat").encode(),
    "camel case": b"ClassName,ImageId\ncat,cats/1\ncat,cats/a b\nhot dog,d\xc3\xb6gs/2\n",
    "first row without its suffix": table(",").replace("1.jpg", "1").encode(),
    "pandas' index, saved twice": table(",", ",Unnamed: 0,file,animal", "{i},{i},{0},{1}").encode(),
    "no suffixes": b"id,label\ncats/1,cat\ncats/a b,cat\nd\xc3\xb6gs/2,hot dog\n",
}


@pytest.fixture
def read(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)

    def read(content, name="list.txt", **layout):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = splits(tmp_path / name, **layout)
        return found.get("", found)

    return read


def classes_of(examples):
    return [sorted(examples.classes[label] for label in row if label >= 0) for row in examples.labels]


@pytest.mark.parametrize("case", SAVED)
def test_every_way_to_save_gives_the_same_examples(read, case):
    found = read(SAVED[case])
    assert (found.classes, found.labels.tolist()) == (["cat", "hot dog"], [0, 0, 1])
    assert [found.fetch(name).decode() for name in found.names] == FILES


@pytest.mark.parametrize(
    "text", ["{0} a\n{1} b\n", "My list\n\nn,label,path\n1,a,{0}\n2,b,{1}", "{0}|a\n{1}|b\n\n"]
)
def test_a_list_without_spaces_or_quotes(read, text):
    found = read(text.format(*FILES[::2]))
    assert (list(found.names), found.classes, found.labels.tolist()) == (FILES[::2], ["a", "b"], [0, 1])
    line = 1 + text.partition("{1}")[0].count("\n")
    with pytest.raises(jaxres.JaxresError, match=f"line {line}: gone.jpg"):
        read(text.format(FILES[0], "gone.jpg"))


def test_numbers_keep_their_order_and_a_spreadsheets_decimals_go(read):
    found = read("cats/1.jpg,10.0\ncats/a b.JPG,2.0\ndögs/2.png,10\n")
    assert (found.classes, found.labels.tolist()) == (["2", "10"], [1, 0, 1])


def test_the_root_may_be_elsewhere_with_or_without_a_slash(read, tmp_path):
    for root in (str(tmp_path), f"{tmp_path}/"):
        assert list(read(table(" "), "lists/train.txt", root=root).names) == FILES
    with pytest.raises(jaxres.JaxresError, match=r"3 of the 3 files.*--root"):
        read(table(" "), "lists/train.txt")


def test_missing_files_are_reported_together_with_their_lines(read, capsys):
    text = "path,label\ncats/1.jpg,a\ncats/7.jpg,a\n\ndögs/2.png,b\nbirds/1.jpg,b\n"
    with pytest.raises(jaxres.JaxresError, match=r"2 of the 4 .*line 3: cats/7.jpg, line 6: birds/1.jpg"):
        read(text)
    assert list(read(text, skip_missing=True).names) == ["cats/1.jpg", "dögs/2.png"]
    assert "line 6" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "cats/1.jpg,a;b\ncats/a b.JPG,a\ndögs/2.png,b\n",
        "cats/1.jpg a b\ncats/a b.JPG a\ndögs/2.png b\n",
        'path,tags\ncats/1.jpg,"a, b"\ncats/a b.JPG,a\ndögs/2.png,b\n',
        "path,tags\ncats/1.jpg,\"['a', 'b']\"\ncats/a b.JPG,['a']\ndögs/2.png,['b']\n",
        "path,a,b\ncats/1.jpg,1,1\ncats/a b.JPG,1,0\ndögs/2.png,0,TRUE\n",
        "path,y\ncats/1.jpg,\"('a', 'b')\"\ncats/a b.JPG,\"('a',)\"\ndögs/2.png,\"('b',)\"\n",
        "cats/1.jpg,a\ncats/a b.JPG,a\ndögs/2.png,b\ncats/1.jpg,b\n",
    ],
)
def test_several_labels_in_any_usual_form(read, text):
    assert classes_of(read(text, multi_label=True if text.endswith("jpg,b\n") else None)) == [
        ["a", "b"],
        ["a"],
        ["b"],
    ]


@pytest.mark.parametrize(
    ("header", "labels", "expected"),
    [
        ("", ["0 1 1", "1 0 0", "0 0 0"], [["1", "2"], ["0"], []]),
        ("", ["-1 1 1", "1 -1 -1", "-1 -1 1"], [["1", "2"], ["0"], ["2"]]),
        (
            "id;tags\n",
            ["haze wood", "sun wood", "haze sun"],
            [["haze", "wood"], ["sun", "wood"], ["haze", "sun"]],
        ),
        ("id;bus;target;car\n", ["1;1;0", "0;0;1", "0;1;0"], [["bus", "target"], ["car"], ["target"]]),
        ("id;label\n", ["1,0", "2,0", "1,0"], [["1"], ["2"], ["1"]]),
    ],
)
def test_flags_tags_and_decimal_commas(read, header, labels, expected):
    text = header + "".join(f"{a}{';' if header else ' '}{b}\n" for a, b in zip(FILES, labels, strict=True))
    assert classes_of(read(text).with_label_rows()) == expected


def test_a_line_for_each_class_keeps_spaces_in_names(read, tmp_path):
    train = read("cats/1.jpg,stop sign\ncats/1.jpg,car\n", multi_label=True)
    assert train.classes == ["car", "stop sign"]
    (tmp_path / "val.csv").write_text("cats/1.jpg,stop sign\n")
    assert splits(tmp_path / "val.csv", train)[""].classes == ["stop sign"]


def test_rows_that_are_left_out_add_no_class(read):
    assert read(table(",") + "Total,3\n", skip_missing=True).classes == ["cat", "hot dog"]
    assert list(read("path,label,split\ncats/1.jpg,a,train\ngone.jpg,,test\n")) == ["train"]
    assert (
        list(read("path,label,is_valid\ncats/1.jpg,0,False\ndögs/2.png,1,True\n")["val"].names) == FILES[2:]
    )


def test_a_comma_in_a_class_name_does_not_part_it(read):
    found = read('cats/1.jpg,"tabby, tabby cat"\ndögs/2.png,"pug, pug-dog"\n')
    assert (found.kind, found.classes) == ("classification", ["pug, pug-dog", "tabby, tabby cat"])


def test_a_column_of_splits_parts_the_list(read):
    found = read("path,label,set\ncats/1.jpg,a,Train\ncats/a b.JPG,a,valid\ndögs/2.png,b,train\n")
    assert {split: list(part.names) for split, part in found.items()} == {
        "train": FILES[::2],
        "val": [FILES[1]],
    }


@pytest.mark.parametrize(
    ("text", "layout", "message"),
    [
        ("", {}, "lists no images"),
        ("cats/1.jpg\ndögs/2.png\n", {}, "no labels"),
        ("path,breed,colour\ncats/1.jpg,a,b\n", {}, "breed, colour. Name one with --label-column"),
        ("path,breed,colour\ncats/1.jpg,a,b\n", {"label_column": "color"}, "Did you mean 'colour'"),
        ("cats/1.jpg,a\ncats/a b.JPG,\ndögs/2.png,b\n", {}, "one label on line 2"),
        ("cats/1.jpg,a\ncats/a b.JPG,#N/A\ndögs/2.png,b\n", {}, "one label on line 2"),
        ('cats/1.jpg,a\ncats/a b.JPG,"a\ndögs/2.png,b\n', {}, "cell on line 2 of"),
        ("cats/1.jpg,a\ncats/a b.JPG,a,b\ndögs/2.png,b\n", {}, "Lines 2 "),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", {}, "list.txt"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(read, text, layout, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        read(text, **layout)


def test_a_workbook_is_refused_with_the_fix(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(b"PK")
    with pytest.raises(jaxres.JaxresError, match="Save it as CSV"):
        splits(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("label", "encoding"), [("кошка", "cp1251"), ("猫", "shift_jis"), ("小狗", "gbk"), ("żółw", "cp1250")]
)
def test_a_code_page_is_refused_and_never_garbled(read, label, encoding):
    text = f"cats/1.jpg,{label}\n" * 20 + "cats/a b.JPG,a\n"
    with pytest.raises(jaxres.JaxresError, match="Save it as UTF-8"):
        read(text.encode(encoding))
    assert read(text).classes == read(text.encode("utf-16")).classes == ["a", label]


@pytest.mark.parametrize("header", ["", "path label split\n"])
def test_a_list_with_spaces_may_have_a_column_of_splits(read, header):
    found = read(header + "cats/1.jpg 0 train\ndögs/2.png  1 test\n")
    assert {part: (list(own.names), own.present()) for part, own in found.items()} == {
        "train": (FILES[:1], ["0"]),
        "test": (FILES[2:], ["1"]),
    }


def test_an_open_quote_in_a_note_swallows_no_rows(read):
    text = 'path,label,note\ncats/1.jpg,a,"5 inch{}\ncats/a b.JPG,a,\ndögs/2.png,b,\n'
    with pytest.raises(jaxres.JaxresError, match="runs on over further rows"):
        read(text.format(""))
    assert list(read(text.format('\nlong"')).names) == FILES
