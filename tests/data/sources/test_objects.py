"""Data that a Python program holds."""

import numpy as np
import pandas
import pytest
from helpers.support import QUICK, changed, for_scoring
from PIL import Image

import jaxres

LABELS = np.arange(24) % 4
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 16, 16, 3), "u1")


class Indexable:
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return self.item(PIXELS[index], LABELS[index])


class Shuffling:
    rng = np.random.default_rng(0)

    def __iter__(self):
        return ((PIXELS[chosen], LABELS[chosen]) for chosen in self.rng.permutation(24).reshape(6, 4))


def batches(size=8, images=PIXELS):
    return [(images[i : i + size], LABELS[i : i + size]) for i in range(0, 24, size)]


def test_every_form_scores_as_arithmetic_says(tiny):
    logits = np.asarray(tiny(tiny.preprocess(PIXELS)), float)
    loss = np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(24), LABELS])
    for data in (
        (PIXELS, LABELS),
        (PIXELS, LABELS[:, None].astype(float)),
        (PIXELS.transpose(0, 3, 1, 2), np.eye(4)[LABELS]),
        {"image": PIXELS, "label": LABELS.tolist()},
        list(zip(PIXELS, LABELS, strict=True)),
        Indexable(lambda image, label: (Image.fromarray(image), int(label))),
        Indexable(lambda image, label: {"image": image, "label": label}),
        tuple(zip(*zip(PIXELS, LABELS, strict=True), strict=True)),
        pandas.DataFrame({"image": list(PIXELS), "label": LABELS})[::-1],
        [list(batch) for batch in batches(12)],
        [(images, np.eye(4)[labels]) for images, labels in batches()],
        batches(5),
        iter(batches(7, np.asarray(tiny.preprocess(PIXELS)))),
    ):
        found = jaxres.evaluate(tiny, data, batch_size=8)
        assert (found["count"], found["top1"]) == (24, np.mean(logits.argmax(1) == LABELS))
        assert found["loss"] == pytest.approx(loss, rel=1e-5)


def test_a_sets_own_class_names_are_used():
    data = Indexable(lambda *pair: pair)
    data.classes = ["d", "c", "b", "a"]
    assert for_scoring(data).classes == data.classes


def test_a_list_of_batches_repeats_and_an_iterator_ends_the_run(tiny, tmp_path):
    options = QUICK | {"val": (PIXELS, LABELS)}
    listed = jaxres.finetune(tiny, batches(), out=tmp_path / "a", **options)
    endless = jaxres.finetune(tiny, iter(batches(4) * 9), out=tmp_path / "b", **options)
    assert changed(listed.model, tiny)
    assert not changed(listed.model, endless.model)
    assert jaxres.finetune(tiny, iter(batches()), out=tmp_path / "c", **options).metrics["steps"] == 3


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((PIXELS, LABELS[1:]), {}, "24 images and 23 labels"),
        ((PIXELS, np.where(LABELS, LABELS, np.nan)), {}, "Some labels are NaN"),
        ({"pictures": PIXELS}, {}, "Call them image and label"),
        ((PIXELS[:3], ["a", None, "b"]), {}, "images 1 have no label"),
        (Shuffling(), {}, "Pass val="),
        (3, {}, "cannot be a int"),
        (iter(()), {}, "no batches"),
        (iter(batches()), {"max_steps": None}, "max_steps="),
        (batches(), {"jitter": 0.4}, "--jitter has no effect"),
        ([(PIXELS, LABELS + 1)], {}, "from 1 to 4, and the head has 4"),
    ],
)
def test_mistakes_are_named(tiny, tmp_path, data, options, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        jaxres.finetune(tiny, data, out=tmp_path, **QUICK | options)
