"""Sets that TFDS really prepared, read where there is no TensorFlow."""

import importlib.util
import io
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers.support import QUICK, changed, refusal, tiny_model
from PIL import Image
from tensorflow_datasets.image_classification.cifar import Cifar10

import jaxres
from jaxres.data.sources.tfds import open_splits
from jaxres.settings import DataOptions

pytestmark = pytest.mark.xdist_group("tfds")
CIFAR = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), "u1")
KINDS = ("tfrecord", "array_record")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("JAXRES_CACHE", str(tmp_path / "cache/jaxres"))


@pytest.fixture(scope="module")
def prepared(oracle, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    oracle("tfds_sets.py", photos, folder)
    return folder


def split(name, folder, which="", **layout):
    return open_splits(f"tfds:{name}", DataOptions(data_dir=str(folder), **layout))[which]()


def test_there_is_no_tensorflow():
    assert importlib.util.find_spec("tensorflow") is None


@pytest.mark.parametrize("kind", KINDS)
def test_every_image_comes_with_its_label_and_splits_can_be_sliced(prepared, photos, kind):
    expected = {path.read_bytes(): path.parent.name for path in photos.glob("train/*/*")}
    for _ in range(2):  # The second time, the index comes from the cache.
        found = split("colours", prepared / kind, "train")
        assert found.classes == ["red", "green", "blue"]
        assert {
            found.fetch(n): found.classes[i] for n, i in zip(found.names, found.labels, strict=True)
        } == expected
    first, rest = (split(f"colours:1.0.0:train[{part}]", prepared / kind) for part in (":25%", "25%:"))
    assert (len(first), [*first.names, *rest.names]) == (9, list(found.names))
    assert (
        len(split("colours:train+validation", prepared / kind))
        == len(split("colours:all", prepared / kind))
        == 48
    )
    assert split("colours", prepared / kind, "val", label_column="tags").counts().tolist() == [12, 4, 4]


@pytest.mark.parametrize("kind", KINDS)
def test_a_test_split_whose_labels_are_withheld_is_left_out(prepared, kind):
    assert set(open_splits("tfds:colours", DataOptions(data_dir=str(prepared / kind)))) == {"train", "val"}


def test_a_folder_a_list_a_csv_arrays_and_tfds_score_alike(prepared, photos, tmp_path):
    model = tiny_model(num_classes=3).replace(classes=["green", "red", "blue"])
    paths = sorted(photos.glob("val/*/*"))
    numbered = (f"{p.relative_to(photos)} {model.classes.index(p.parent.name)}\n" for p in paths)
    (tmp_path / "list.txt").write_text("".join(numbered))
    (tmp_path / "a.csv").write_text("label,path\n" + "".join(f"{p.parent.name},{p}\n" for p in paths))
    expected = jaxres.evaluate(model, photos / "val")
    intervals = expected.pop("intervals")
    for data, options in (
        (tmp_path / "list.txt", {"root": photos}),
        (tmp_path / "a.csv", {}),
        (([jaxres.read_image(p) for p in paths], [p.parent.name for p in paths]), {}),
        *(("tfds:colours", {"data_dir": prepared / kind}) for kind in KINDS),
    ):
        found = jaxres.evaluate(model, data, **options)
        assert found.pop("intervals").keys() == intervals.keys()
        assert found == pytest.approx(expected, rel=1e-6)


def test_a_tfrecord_run_resumes_exactly_and_equals_an_array_record_one(prepared, tiny, tmp_path):
    def stop(record):
        if record["step"] == 4:
            raise KeyboardInterrupt

    options = QUICK | {"data_dir": prepared / "tfrecord", "checkpoint_every": 2, "out": tmp_path / "a"}
    with pytest.raises(KeyboardInterrupt):
        jaxres.finetune(tiny, "tfds:colours", callback=stop, **options)
    steps = []
    resumed = jaxres.finetune(tiny, "tfds:colours", callback=lambda r: steps.append(r["step"]), **options)
    whole = jaxres.finetune(
        tiny, "tfds:colours", data_dir=prepared / "array_record", out=tmp_path / "b", **QUICK
    )
    assert (steps[0], resumed.model.classes) == (3, ["red", "green", "blue"])
    assert not changed(resumed.model, whole.model)


@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_that_is_cut_short_is_named(prepared, tmp_path, kind):
    shutil.copytree(prepared / kind, tmp_path / kind)
    shard = next((tmp_path / kind).rglob("*train*00001-of-*"))
    shard.write_bytes(shard.read_bytes()[:3000])
    with pytest.raises(jaxres.JaxresError, match=shard.name):
        split("colours:train", tmp_path / kind)


def test_a_wrong_name_or_split_is_explained(prepared, base, capsys):
    where = ("--data-dir", prepared / "tfrecord")
    assert "Did you mean 'cifar10'" in refusal(capsys, "evaluate", base, "tfds:cifar_10x", *where)
    assert "train, validation" in refusal(capsys, "evaluate", base, "tfds:colours:tset", *where)


class Unprepared(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=["dark", "light"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for i in range(6):
            yield i, {"image": np.full((8, 8, 3), 200 * (i % 2), "u1"), "label": i % 2}


class ByHand(Unprepared):
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Put by_hand.tar into manual_dir."

    def _split_generators(self, manager):
        return {"train": (manager.manual_dir / "by_hand.tar").read_bytes()}


def test_an_unprepared_set_is_prepared_once(tmp_path, capsys):
    for times in (1, 0):
        assert split("unprepared", tmp_path, "train").counts().tolist() == [3, 3]
        printed = capsys.readouterr()
        assert (printed.err.count("Preparing unprepared"), printed.out) == (times, "")


class LocalCifar(Cifar10):
    """TFDS's own code for CIFAR-10, on a file of three images in place of the download."""

    def _split_generators(self, manager):
        (path := manager.download_dir / "batch.bin").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            b"".join(bytes([i]) + image.transpose(2, 0, 1).tobytes() for i, image in enumerate(CIFAR))
        )
        return {"train": self._generate_examples("train_", [path])}


def test_cifars_own_code_prepares_it_without_tensorflow(tmp_path):
    found = split("local_cifar", tmp_path, "train")
    for name, label in zip(found.names, found.labels, strict=True):
        assert np.array_equal(Image.open(io.BytesIO(found.fetch(name))), CIFAR[label])
    assert len(found) == 3


def test_a_manual_download_is_explained(tmp_path):
    with pytest.raises(jaxres.JaxresError, match=r"manual download into .*Put by_hand.tar"):
        split("by_hand", tmp_path, "train")
