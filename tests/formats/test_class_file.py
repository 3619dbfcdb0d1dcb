"""Files of class names, as people and their programs write them."""

import json

import numpy as np
import pytest
from helpers import scenes
from helpers.support import for_scoring
from hypothesis import given, settings
from hypothesis import strategies as some

import jaxres
from jaxres.formats import hints

WORDS = [
    "cat",
    "Great Dane",
    "traffic light",
    "t-shirt",
    "café",
    "猫",
    "3d printer",
    "boeing 747",
    "no",
    "id",
]
LINES = [
    *("{name}", '"{name}"', "{name},,", "  {name} \t"),
    *("{n} {name}", "{n},{name}", "{n}: {name}", "{n}\t{name}", "{n}. {name}", '{n};"{name}"'),
    *("{name} {n}", "{name},{n}", "{name}={n}"),
]
TITLES = ["", "Classes", "class_name", "My classes:", "# exported on Monday"]


@some.composite
def variants(draw):
    names = draw(some.permutations(WORDS))[:3]
    form, end = draw(some.sampled_from(LINES)), draw(some.sampled_from(["\n", "\r\n", "\r", "\n\n"]))
    lines = [form.format(name=name, n=number) for number, name in enumerate(names)]
    lines = draw(some.permutations(lines)) if "{n}" in form else lines
    whole = [", ".join(names), ";".join(names), json.dumps(names, indent=1, ensure_ascii=False), repr(names)]
    text = end.join([draw(some.sampled_from(TITLES)), *lines, ""])
    text = draw(some.sampled_from(whole)) if draw(some.integers(0, 4)) == 0 else text
    return names, text.encode(draw(some.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scenes.write(tmp_path_factory.mktemp("scenes"), [("val", 1)], named=False)


@settings(max_examples=200)
@given(variants())
def test_every_variant_gives_the_clean_files_names_to_a_head_and_to_masks(data, variant):
    names, contents = variant
    (data / "classes.txt").write_bytes(contents)
    assert hints.classes(data / "classes.txt", 3) == hints.classes(data / "classes.txt") == names
    found = for_scoring(data)
    assert found.classes == names
    assert np.array_equal(found.mask(found.names[0]), scenes.scene(100)[1])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("grade 1\ngrade 0\ngrade 2\ngrade 3", None),
        ("1 star\n2 stars\n3 stars\n4 stars", None),
        ("boeing 737\nairbus 320\nembraer 190\nfokker 100", None),
        ("tench, Tinca tinca\ngoldfish, Carassius auratus\nhen\ncock", None),
        ("label\ntitle\ntext\nfigure", None),
        ("3\n2\n1\n0", None),
        ("1 a\n2 b\n3 c\n4 d", "abcd"),
        ("id,name,parent\n0,a,x\n1,b,x\n2,c,y\n3,d,y", "abcd"),
        ("Survey of May\n\na\nb\nc\nd", "abcd"),
        ("{0: 'a',\n 1: 'b',\n 2: 'c',\n 3: 'd'}", "abcd"),
        ("__ignore__\na\nb\nc\nd", "abcd"),
    ],
)
def test_names_are_told_from_numbers_and_titles(base, tmp_path, text, names):
    (tmp_path / "names.txt").write_text(text)
    assert jaxres.load(base, classes=tmp_path / "names.txt").classes == list(names or text.split("\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 a\n1 b\n2 c\n5 d", "without a gap"),
        ("0,a\n1,b\n1,c\n2,d", "one number or colour to two"),
        ("Survey of May\na\nb\nc\nd", "has 5 names"),
        ("class\na\nb\nc", "has 3 names"),
        ("\n\n", "names no class"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(base, tmp_path, text, message):
    (tmp_path / "names.txt").write_text(text)
    with pytest.raises(jaxres.JaxresError, match=message):
        jaxres.load(base, classes=tmp_path / "names.txt")
