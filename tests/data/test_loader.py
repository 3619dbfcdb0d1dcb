"""Batches and augmentation."""

import numpy as np
import pytest

from jaxres.data import loader
from jaxres.data.augment import Augmentation
from jaxres.data.reader import Budget, Reader
from jaxres.data.sources import folders
from jaxres.preprocessing import Preprocessing


@pytest.fixture
def stream(photos):
    def stream(batches, seed=0, shard=None, budget=0):
        examples, augmentation = folders.read(photos / "train"), Augmentation((8, 8), 0.35, True)
        reader = Reader(examples.fetch, Preprocessing(), augmentation.short_side, Budget(budget))
        found = list(
            loader.training_batches(examples, reader, augmentation, 8, batches, seed, shard or loader.Shard())
        )
        return {key: np.stack([batch[key] for batch in found]) for key in ("image", "label")}

    return stream


def test_each_epoch_has_every_image_with_its_own_label_in_a_new_order(stream):
    found = stream(range(9))
    first, second = found["label"].reshape(2, 36)
    assert np.bincount(first).tolist() == np.bincount(second).tolist() == [12] * 3
    assert first.tolist() != second.tolist()
    assert np.array_equal(2 - found["image"].mean((2, 3)).argmax(-1), found["label"])  # blue, green, red


def test_a_batch_depends_only_on_seed_and_number(stream):
    whole = stream(range(7))["image"]
    assert np.array_equal(stream(range(4, 7), shard=loader.Shard(workers=5), budget=5000)["image"], whole[4:])
    halves = [stream(range(7), shard=loader.Shard(host, 2))["image"] for host in (0, 1)]
    assert np.array_equal(np.concatenate(halves, axis=1), whole)
    assert not np.array_equal(stream(range(7), seed=1)["image"], whole)


def test_crops_cover_the_stated_areas_and_half_are_mirrored():
    y, x = np.mgrid[:200, :200]
    pixels, augmentation = np.stack([x, y, y], -1).astype("u1"), Augmentation((100, 100), 0.35, True)
    crops = np.stack(
        [augmentation(pixels, Preprocessing(), np.random.default_rng(i)) for i in range(300)]
    ).astype(int)
    across, down = crops[:, 0, -1, 0] - crops[:, 0, 0, 0], crops[:, -1, 0, 1] - crops[:, 0, 0, 1]
    areas = np.abs(across) * down / 200**2
    assert 0.33 < areas.min() < 0.4
    assert 0.85 < areas.max() <= 1
    assert 0.4 < (across < 0).mean() < 0.6
