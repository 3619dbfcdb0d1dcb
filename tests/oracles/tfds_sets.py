"""Prepares class folders as a TFDS set in both formats, with TensorFlow: tfds_sets.py PHOTOS OUT."""

import pathlib
import sys

import tensorflow_datasets as tfds

photos, out = map(pathlib.Path, sys.argv[1:])
tfds.core.utils.gcs_utils._is_gcs_disabled = True


class Colours(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        label = tfds.features.ClassLabel(names=["red", "green", "blue"])
        features = {"image": tfds.features.Image(), "label": label, "tags": tfds.features.Sequence(label)}
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
        )

    def _split_generators(self, manager):
        withheld = ((key, own | {"label": -1, "tags": []}) for key, own in self._generate_examples("val"))
        parts = {"train": self._generate_examples("train"), "validation": self._generate_examples("val")}
        return parts | {"test": withheld}

    def _generate_examples(self, split):
        for path in sorted((photos / split).glob("*/*")):
            name = path.parent.name
            yield (
                str(path.relative_to(photos)),
                {"image": str(path), "label": name, "tags": sorted({name, "red"})},
            )


for kind in ("tfrecord", "array_record"):
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    Colours(data_dir=out / kind, file_format=kind).download_and_prepare(download_config=config)
