"""The hold-out: what never crosses it, and what a later stage inherits."""

import functools

import numpy as np
import pytest
from helpers import photos
from helpers.photos import VERSIONS, photo
from helpers.support import splits
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from jaxres.data import dividing, holdout, images
from jaxres.data.images import BadImageError
from jaxres.data.sources.classified import Classified
from jaxres.errors import JaxresError

FILES = st.tuples(st.integers(0, 39), st.integers(0, 3), st.sampled_from(["", "", "", *"pqrstu"]))
"""A photo, its version and its group."""


@functools.cache
def stored(number, version):
    return VERSIONS[version](photo(number))


def dataset(files, prefix=""):
    by_name = {f"{prefix}{index}": file for index, file in enumerate(files)}
    labels, groups = np.array([file[0] % 3 for file in files]), np.array([file[2] for file in files])
    fetch = lambda name: stored(*by_name[name][:2])  # noqa: E731
    return Classified("the data", list(by_name), fetch, labels, list("abc"), groups=groups), by_name


def divided(files, prefix="", **request):
    """The files that are trained on and those that are validated on, and the split."""
    data, by_name = dataset(files, prefix)
    split = dividing.divide({"train": data}, dividing.Request(**request), hold_out=True)
    return *([by_name[name] for name in part.names] for part in (split.train, split.val.data)), split


@given(st.lists(FILES, min_size=2, max_size=60), st.integers(0, 9), st.sampled_from([None, 0.1, 0.5]))
def test_no_copy_and_no_group_is_on_both_sides(files, seed, fraction):
    assume(len({file[0] for file in files}) > 3)
    train, val, split = divided(files, seed=seed, fraction=fraction)
    if split.val.all_seen:
        assert train == val == files
        return
    assert sorted(train + val) == sorted(files)
    assert not {file[0] for file in train} & {file[0] for file in val}
    assert not {file[2] for file in train} & {file[2] for file in val} - {""}
    assert {file[0] % 3 for file in train} == {file[0] % 3 for file in files}


@given(st.lists(FILES, max_size=30), st.lists(FILES, max_size=30), st.randoms(use_true_random=False))
def test_later_stages_validate_on_nothing_that_an_earlier_one_trained_on(second, third, random):
    files, trained, keys = [(number, 0, "") for number in range(10, 40)], set(), np.zeros(0, np.uint64)
    for stage, added in enumerate([[], second, third]):
        files = random.sample(files + added, len(files) + len(added))
        try:
            train, val, split = divided(files, f"moved{stage}/", seed=stage, lineage=np.sort(keys))
        except JaxresError as error:
            assert stage and "--val" in str(error)
            return
        assert split.val.all_seen or not trained & {file[0] for file in val}
        trained, keys = trained | {file[0] for file in train}, np.append(keys, split.lineage)


def test_groups_leave_each_class_its_share_and_a_rare_class_its_turn():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 8, 400)
    strata = np.repeat(np.append(rng.integers(0, 3, 398), [3, 3]), sizes)
    units = np.repeat(np.cumsum(sizes) - sizes, sizes)
    for seed in range(5):
        held = holdout.held_out(strata, None, seed, units)
        assert np.bincount(strata, held)[:3] / np.bincount(strata)[:3] == pytest.approx([0.2] * 3, abs=0.015)
        assert 0 < held[strata == 3].sum() < (strata == 3).sum()


def test_one_huge_group_stays_in_training():
    units = np.where(np.arange(100) < 80, 0, np.arange(100))
    for seed in range(10):
        assert not holdout.held_out(np.zeros(100, int), None, seed, units)[:80].any()


def readable(train):
    for name in train.names:
        try:
            yield train.fetch(name)
        except BadImageError as error:
            assert error.reason == images.WITHHELD


@pytest.mark.parametrize("count", [12, 100])
def test_a_set_too_large_to_read_trains_on_no_exact_copy_and_no_group_of_its_hold_out(monkeypatch, count):
    monkeypatch.setattr(dividing, "MOST_READ", 50)
    monkeypatch.setattr(dividing, "_SAMPLED", 60)
    files = [
        (n, 0, f"g{n // 2}" * (n < 6)) for n in np.random.default_rng(0).integers(0, count, 240).tolist()
    ]
    train, val, split = divided(files)
    assert val
    assert not split.val.all_seen
    assert not {file[2] for file in train} & {file[2] for file in val} - {""}
    met = set(readable(split.train))
    assert met == {stored(*file[:2]) for file in train} - {stored(*file[:2]) for file in val}
    assert len(met) > count / 2


def test_a_rare_class_of_masks_is_on_both_sides(tmp_path):
    photos.write(tmp_path / "images", {f"{n}.png": n for n in range(30)})
    (tmp_path / "masks").mkdir()
    for n in range(30):
        mask = np.zeros((48, 48), "u1")
        mask[:20], mask[40:] = 1, 2 * (n < 3)
        Image.fromarray(mask).save(tmp_path / f"masks/{n}.png")
    for seed in range(6):
        split = dividing.divide({"train": splits(tmp_path)[""]}, dividing.Request(seed=seed), hold_out=True)
        assert sum(2 in split.val.data.mask(name) for name in split.val.data.names) == 1


def test_distinct_photos_are_not_taken_for_those_that_a_model_has_met():
    *_, split = divided([(number, 0, "") for number in range(200)])
    data, _ = dataset([(number, 1, "") for number in range(100, 400)])
    seen = {
        int(name) + 100
        for name in dividing.for_scoring(data, dividing.Request(lineage=np.sort(split.lineage))).seen
    }
    trained = {int(name) for name in split.train.names if int(name) >= 100}
    assert seen <= trained
    assert len(seen) >= 0.95 * len(trained)
