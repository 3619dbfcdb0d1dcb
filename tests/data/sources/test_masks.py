"""Masks as people keep them, and their augmentation."""

import numpy as np
import pytest
from helpers import scenes
from helpers.support import for_scoring
from PIL import Image

import jaxres
from jaxres.data.mask_reader import resized
from jaxres.preprocessing import Preprocessing

IMAGE, MASK = scenes.scene(0)


def only_mask(data):
    found = for_scoring(data)
    assert len(found) == 1
    return found.mask(found.names[0]), found.classes


@pytest.mark.parametrize(
    ("image", "mask", "named"),
    [
        ("images/a.jpg", "masks/a.png", ""),
        ("val/Images/a b.JPG", "val/Masks/A b_mask.PNG", ""),
        ("images/val/x/a.png", "annotations/val/x/a.png", ""),
        ("images/val/a.png", "masks/val/a.png", "images/val"),
        ("images/a.jpg", "labels/a.jpg.png", ""),
    ],
)
def test_layouts(tmp_path, image, mask, named):
    scenes.put(tmp_path / image, IMAGE)
    scenes.put(tmp_path / mask, MASK)
    found, classes = only_mask(tmp_path / named)
    assert (found.tolist(), classes) == (MASK.tolist(), ["0", "1", "2"])


@pytest.mark.parametrize(
    "text",
    [
        "i/a.jpg long/name/a.png\n",
        "i/a.jpg\tlong/name/a.png\r\n\r\n",
        "My pairs\nmask;image\nlong/name/a.png;i/a.jpg",
        "image,mask,split\ni\\a.jpg,long\\name\\a.png,val",
    ],
)
def test_lists_of_pairs(tmp_path, text):
    scenes.put(tmp_path / "i/a.jpg", IMAGE)
    scenes.put(tmp_path / "long/name/a.png", MASK)
    (tmp_path / "list.txt").write_text(text)
    (tmp_path / "classes.txt").write_text("\ufeffred\r\n\r\ngreen\r\nblue\r\n", "utf-8")
    found, classes = only_mask(tmp_path / "list.txt")
    assert (found.tolist(), classes) == (MASK.tolist(), scenes.NAMES)


@pytest.mark.parametrize("kind", ["palette", "16 bits", "grey as RGB"])
def test_a_masks_values_are_kept(tmp_path, kind):
    stored = {
        "16 bits": MASK.astype("u2"),
        "grey as RGB": np.dstack([MASK] * 3),
    }
    scenes.put(tmp_path / "images/a.png", IMAGE)
    scenes.put(tmp_path / "masks/a.png", stored.get(kind, MASK), palette=kind == "palette")
    (tmp_path / "classes.txt").write_text("a\nb\nc\n")
    np.testing.assert_array_equal(only_mask(tmp_path)[0], MASK)


def test_cityscapes_ids_become_its_19_classes(tmp_path):
    ids = np.arange(34, dtype="u1")[None]
    scenes.put(tmp_path / "leftImg8bit/val/ulm/ulm_000001_000019_leftImg8bit.png", np.dstack([ids] * 3))
    for kind, values in (
        ("labelIds", ids),
        ("color", np.dstack([ids, ids, 0 * ids])),
        ("instanceIds", 0 * ids),
    ):
        scenes.put(tmp_path / f"gtFine/val/ulm/ulm_000001_000019_gtFine_{kind}.png", values)
    found, classes = only_mask(tmp_path)
    # From the table of labels in cityscapesScripts.
    scored = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
    assert found[0].tolist() == [scored.index(i) if i in scored else 255 for i in range(34)]
    assert (classes[0], classes[13], classes[18]) == ("road", "car", "bicycle")


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("a.png", IMAGE, "which is which class"),
        ("a.jpg", MASK, "is a JPEG"),
        ("b.png", MASK, "have no mask: a.png"),
        ("a.png", MASK[:-1], "40x56 and its mask 39x56"),
        ("a.png", MASK.clip(0, 4), "--ignore-label 4"),
    ],
)
def test_a_wrong_mask_is_named(tmp_path, name, mask, message):
    scenes.put(tmp_path / "images/a.png", IMAGE)
    scenes.put(tmp_path / "masks" / name, mask)
    (tmp_path / "classes.txt").write_text("a\nb\nc\n")
    with pytest.raises(jaxres.JaxresError, match=message):
        found = for_scoring(tmp_path)
        found.reader(Preprocessing())(found.names[0])


def test_a_table_with_labels_is_no_list_of_pairs(tmp_path):
    scenes.put(tmp_path / "a.jpg", IMAGE)
    (tmp_path / "list.csv").write_text("image,mask,label\na.jpg,m.png,cat")
    assert for_scoring(tmp_path / "list.csv").classes == ["cat"]


def test_splits_under_other_names_are_not_mixed(tmp_path):
    for name in ("train2017/a", "val2017/b"):
        scenes.put(tmp_path / f"images/{name}.png", IMAGE)
        scenes.put(tmp_path / f"annotations/{name}.png", MASK)
    with pytest.raises(jaxres.JaxresError, match="look like splits"):
        for_scoring(tmp_path)
    assert len(for_scoring(tmp_path / "images/val2017")) == 1


def test_masks_of_one_class_are_not_trained_on(tmp_path, tiny):
    scenes.put(tmp_path / "images/a.png", IMAGE)
    scenes.put(tmp_path / "masks/a.png", np.uint8(255) * (MASK == 1))
    with pytest.raises(jaxres.JaxresError, match="only one class"):
        jaxres.finetune(tiny, tmp_path, ignore_label=255)


def test_masks_lie_beside_their_images_as_roboflow_exports_them(tmp_path):
    for part in ("train", "valid"):
        scenes.put(tmp_path / part / "a_jpg.rf.1f.jpg", IMAGE)
        scenes.put(tmp_path / part / "a_jpg.rf.1f_mask.png", MASK)
        (tmp_path / part / "_classes.csv").write_text("Pixel Value, Class\n0, red\n1, green\n2, blue")
    for data in (tmp_path, tmp_path / "train"):
        found, classes = only_mask(data)
        assert (found.tolist(), classes) == (MASK.tolist(), scenes.NAMES)
    scenes.put(tmp_path / "valid/a_jpg.rf.1f_gt.png", MASK)
    with pytest.raises(jaxres.JaxresError, match="has several masks"):
        for_scoring(tmp_path)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_mask_is_turned_upright_as_its_image_is(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[274] = orientation
    for folder, upright in (("images", IMAGE), ("masks", MASK)):
        (tmp_path / folder).mkdir()
        Image.fromarray(np.rot90(upright, turns)).save(tmp_path / folder / "a.png", exif=exif)
    found = for_scoring(tmp_path)
    scored = found.reader(Preprocessing(MASK.shape)).scored(found.names[0], 0)
    assert (scored["image"].tolist(), scored["label"].tolist()) == (IMAGE.tolist(), MASK.tolist())


def test_resizing_invents_no_class():
    assert resized(np.uint8([[0, 9, 255]]), (1, 6)).tolist() == [[0, 0, 9, 9, 255, 255]]
