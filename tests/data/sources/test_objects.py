"""Data that a Python program holds."""

import numpy as np
import pandas
import pytest
from helpers.support import QUICK, changed, for_scoring
from PIL import Image

import jaxres
from jaxres.data.sources.streams import Stream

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


def test_a_generator_may_fill_the_same_arrays_again(tiny):
    def refilled():
        pixels, labels = np.empty_like(PIXELS[:4]), np.empty_like(LABELS[:4])
        for start in range(0, len(PIXELS), 4):
            pixels[:], labels[:] = PIXELS[start : start + 4], LABELS[start : start + 4]
            yield pixels, labels

    kept = Stream(refilled(), lambda _: "classification").kept()
    np.testing.assert_array_equal(np.concatenate([batch["image"] for batch in kept.once()]), PIXELS)
    np.testing.assert_array_equal(kept.labels, LABELS)


@pytest.mark.parametrize(("kind", "after_going_back"), [(list, [3, 4]), (tuple, [3, 4]), (iter, [6, 7])])
def test_each_step_gets_its_own_batch_in_a_later_phase_and_after_going_back(tiny, kind, after_going_back):
    stream = Stream(kind([(PIXELS[:2], np.full(2, step)) for step in range(9)]), lambda _: "classification")

    def taken(*steps):
        return [batch["label"][0] for batch in stream.for_steps(range(*steps), 2, tiny.preprocessing)]

    assert [taken(1, 4), taken(4, 6), taken(3, 5)] == [[1, 2, 3], [4, 5], after_going_back]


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
