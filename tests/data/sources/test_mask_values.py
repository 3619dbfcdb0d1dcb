"""What the values of masks mean. Each mask is made from known classes, which have to come back."""

import numpy as np
import pytest
from helpers.support import for_scoring, splits
from PIL import Image

import jaxres

TRUTH = np.zeros((32, 32), "u1")
TRUTH[8:16], TRUTH[20:] = 1, 2
DISC = np.hypot(*np.mgrid[-16:16, -16:16]) < 10
COLOURS = np.uint8([[0, 0, 0], [0, 255, 0], [255, 0, 0]])
# From the development kit's VOClabelcolormap.m: background, aeroplane, bicycle, and 255.
VOC = np.zeros((256, 3), "u1")
VOC[[1, 2, 255]] = (128, 0, 0), (0, 128, 0), (224, 224, 192)
OUTLINED = np.where(np.arange(32)[:, None] == 7, np.uint8(255), TRUTH)


def write(root, masks, names=None, suffix="png"):
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for index, mask in enumerate(masks):
        Image.new("RGB", (32, 32), index).save(root / f"images/{index}.png")
        (Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask).save(
            root / f"masks/{index}.{suffix}"
        )
    if names:
        (root / "classes.txt").write_text(names)
    return root


def named(data):
    """Each pixel's class by name, and "" where it is ignored."""
    names = np.array([*data.classes, *[""] * 256])
    return [names[data.mask(name)].tolist() for name in data.names]


def expected(masks, *names):
    return [np.array([*names, *[""] * 256])[mask.astype(int)].tolist() for mask in masks]


def with_palette(mask, palette):
    picture = Image.fromarray(mask)
    picture.putpalette(palette.tobytes())
    return picture


def adaptive(colours):
    return Image.fromarray(colours).convert("P", palette=Image.Palette.ADAPTIVE)


@pytest.mark.parametrize(
    ("mask", "names", "ignore", "meant"),
    [
        (TRUTH, "cat\ndog", 2, ("cat", "dog", "")),
        (TRUTH, "cat\ndog", 0, ("", "cat", "dog")),
        (TRUTH, "cat\ndog\nignore", None, ("cat", "dog", "")),
        (TRUTH, "void\ncat\ndog", "Void", ("", "cat", "dog")),
        (TRUTH, "1 cat\n2 dog", None, ("background", "cat", "dog")),
        (TRUTH, "0,a\n1,b\n2,a", None, "aba"),
        (TRUTH + 1, "a\nb\nc", None, "abc"),
        (TRUTH + 1, None, None, "123"),
        (TRUTH.astype("i4") - 1, "b\nc", -1, ("", "b", "c")),
        (TRUTH.astype("u2") * 1000, None, None, ("0", "1000", "2000")),
        (np.uint8([0, 128, 255])[TRUTH], None, None, ("0", "128", "255")),
        (np.uint8([0, 128, 255])[TRUTH], "a\nb\nc", None, "abc"),
        (np.uint8([0, 128, 255])[TRUTH], None, 128, ("background", "", "foreground")),
        (np.uint8([0, 1, 255])[TRUTH], "a 0\nb 1\nvoid 255", None, ("a", "b", "")),
        (COLOURS[TRUTH], None, None, ("#000000", "#00ff00", "#ff0000")),
        (COLOURS[TRUTH], None, "#FF0000", ("#000000", "#00ff00", "")),
        (COLOURS[TRUTH], "dog #ff0000\ncat #00ff00", None, ("background", "cat", "dog")),
        (COLOURS[TRUTH], "name,r,g,b\nc,255,0,0\na,0,0,0\nb,0,255,0", None, "abc"),
        (COLOURS[TRUTH], "# label:color_rgb:parts:actions\na:0,0,0::\nb:0,255,0::\nc:255,0,0::", None, "abc"),
        (adaptive(COLOURS[TRUTH]), "0 0 0\ta\n0 255 0\tb\n255 0 0\tc", None, "abc"),
        (adaptive(np.dstack([TRUTH] * 3)), "a\nb\nc", None, "abc"),
    ],
)
def test_values_get_the_classes_that_were_meant(tmp_path, mask, names, ignore, meant):
    data = for_scoring(write(tmp_path, [mask], names, "tif"), ignore_label=ignore)
    assert named(data) == expected([TRUTH], *meant)


@pytest.mark.parametrize(
    ("masks", "names", "message"),
    [
        ([TRUTH], "cat\ndog", "add `background` as the first line.*--ignore-label 2"),
        ([TRUTH], "Survey of May\na\nb\nc", "is a title, remove it"),
        ([with_palette(2 - TRUTH, COLOURS[::-1])], "background\nb\nc", "either could be background"),
        ([TRUTH.clip(1)], "a\nb\nc", "number the lines"),
        ([TRUTH], "0 a\n1 b", "have 2, which .* does not name.*--ignore-label 2"),
        ([DISC * np.uint8(255)], "a\nb\nc", "only 0 and 255"),
        ([DISC * np.uint8(255), DISC * np.uint8(1)], None, "Some masks .* have 1 and others 255"),
        ([COLOURS[TRUTH]], "a\nb\nc", "does not say which is which"),
        ([Image.fromarray(COLOURS[TRUTH]).resize((50, 50)).resize((32, 32))], None, "were blended"),
    ],
)
def test_a_doubt_stops_the_command(tmp_path, masks, names, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        for_scoring(write(tmp_path, masks, names))


@pytest.mark.parametrize("names", [None, "foreground", "background\nforeground"])
@pytest.mark.parametrize("kind", ["hard", "one bit", "soft", "soft palette", "jpeg"])
def test_black_and_white_masks_have_two_classes(tmp_path, kind, names):
    hard = Image.fromarray(DISC * np.uint8(255))
    soft = hard.resize((40, 40), Image.Resampling.BILINEAR).resize((32, 32), Image.Resampling.BILINEAR)
    mask = {"one bit": DISC, "soft": soft, "soft palette": adaptive(np.dstack([soft] * 3))}.get(kind, hard)
    data = for_scoring(
        write(tmp_path, [mask, np.zeros_like(TRUTH)], names, "jpg" if kind == "jpeg" else "png")
    )
    truth = np.asarray(soft) >= 128 if "soft" in kind else DISC
    assert named(data) == expected([truth, 0 * truth], "background", "foreground")


def test_a_colour_is_one_class_in_every_palette_and_part(tmp_path):
    truths = [TRUTH * (TRUTH != 1), TRUTH * (TRUTH != 2), TRUTH]
    write(tmp_path / "train", [adaptive(COLOURS[truth]) for truth in truths])
    write(tmp_path / "val", [adaptive(COLOURS[truths[1]])])
    found = splits(tmp_path)
    assert named(found["train"]) == expected(truths, "#000000", "#00ff00", "#ff0000")
    assert named(found["val"]) == named(found["train"])[1:2]


def test_another_sets_palette_follows_the_training_sets_colours(tmp_path):
    train = for_scoring(write(tmp_path / "a", [with_palette(TRUTH, COLOURS)], "a\nb\nc"))
    val = for_scoring(write(tmp_path / "b", [with_palette(2 - TRUTH, COLOURS[::-1])]))
    assert named(val.numbered_like(train)) == expected([TRUTH], *"abc")


@pytest.mark.parametrize("as_rgb", [False, True])
def test_pascal_vocs_palette_gives_its_numbers_and_its_outlines_are_ignored(tmp_path, as_rgb):
    masks = [VOC[OUTLINED]] if as_rgb else [with_palette(OUTLINED, VOC), OUTLINED]
    data = for_scoring(write(tmp_path, masks, "background\naeroplane\nbicycle\nbird"))
    assert named(data) == expected([OUTLINED] * len(masks), "background", "aeroplane", "bicycle")


def test_all_parts_decide_together_whether_255_is_a_class(tmp_path):
    write(tmp_path / "train", [OUTLINED])
    write(tmp_path / "val", [OUTLINED * (OUTLINED == 255)])
    assert named(for_scoring(tmp_path)) == expected([OUTLINED * (OUTLINED == 255)], "0")


def test_a_classes_txt_above_the_data_names_only_a_part_of_its_own_set(tmp_path):
    (tmp_path / "classes.txt").write_text("a\nb\nc")
    assert for_scoring(write(tmp_path / "cells", [TRUTH])).classes == ["0", "1", "2"]
    assert for_scoring(write(tmp_path / "val", [TRUTH])).classes == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("mask", "classes"),
    [
        (TRUTH + 1, ["a", "b", "c"]),
        (np.uint8([0, 128, 255])[TRUTH], ["0", "128", "255"]),
        (adaptive(COLOURS[TRUTH]), ["#000000", "#00ff00", "#ff0000"]),
    ],
)
def test_unnamed_values_take_a_models_classes(tmp_path, mask, classes):
    data = for_scoring(write(tmp_path, [mask]))
    assert named(data.numbered(classes)) == expected([TRUTH], *classes)
    with pytest.raises(jaxres.JaxresError, match="--ignore-label"):
        data.numbered(classes[:2])


def test_only_masks_have_labels_to_ignore(photos):
    with pytest.raises(jaxres.JaxresError, match="--ignore-label is for masks"):
        for_scoring(photos, ignore_label="red")


def test_camvid_has_to_say_that_11_is_unlabelled(real_data):
    with pytest.raises(jaxres.JaxresError, match="--ignore-label 11"):
        for_scoring(real_data / "camvid/val")
    data = for_scoring(real_data / "camvid/val", ignore_label=11)
    stored = np.asarray(Image.open(data.masks[data.names[0]]))
    assert (len(data.classes), data.classes[0]) == (11, "sky")
    assert np.array_equal(data.mask(data.names[0]), np.where(stored == 11, 255, stored))
