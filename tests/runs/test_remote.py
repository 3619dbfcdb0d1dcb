"""Runs and data under gs://, against a stand-in with an object store's limits."""

import io
import sys
from typing import ClassVar

import fsspec
import numpy as np
import pytest
import safetensors.numpy
from helpers.support import QUICK, changed

import jaxres
from jaxres import files
from jaxres.formats import detect


class Upload(io.BytesIO):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def close(self):
        if not self.closed:
            Bucket.objects[self.name] = self.getvalue()
        super().close()


class Bucket(fsspec.AbstractFileSystem):
    """Whole objects under flat names: no folders, no rename, no append and no locks."""

    protocol = ("gs", "gcs")
    objects: ClassVar[dict] = {}

    def ls(self, path, detail=True, **_):
        path, found = self._strip_protocol(path), {}
        for name, data in list(self.objects.items()):
            if name == path or name.startswith(f"{path}/"):
                entry = "/".join(name.split("/")[: path.count("/") + 2])
                found[entry] = {
                    "name": entry,
                    "size": len(data),
                    "type": "file" if entry == name else "directory",
                }
        if not found and "/" in path:
            raise FileNotFoundError(path)
        return list(found.values() if detail else found)

    def info(self, path, **_):
        path, entries = self._strip_protocol(path), self.ls(path)
        return entries[0] if path in self.objects else {"name": path, "size": 0, "type": "directory"}

    def _open(self, path, mode="rb", **_):
        assert mode in ("rb", "wb")
        if mode == "rb" and path not in self.objects:
            raise FileNotFoundError(path)
        return Upload(path) if mode == "wb" else io.BytesIO(self.objects[path])

    def rm_file(self, path):
        self.objects.pop(self._strip_protocol(path), None)

    def mv(self, *_, **__):
        raise AssertionError("an object store cannot rename")


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(jaxres.JaxresError, match="pip install s3fs"):
        jaxres.load("s3://bucket/model")


def test_the_labels_beside_a_remote_file_are_read():
    fsspec.register_implementation("gcs", Bucket, clobber=True)
    weights = safetensors.numpy.save({"w": np.ones(1)})
    Bucket.objects |= {"b/net/model.safetensors": weights, "b/net/labels.txt": b"0 cat\n1 dog\n"}
    assert detect.open_tensors(files.locate("gs://b/net")).stated == {"classes": ["cat", "dog"]}


def test_data_source_and_run_can_all_be_remote(tiny, photos, tmp_path, capsys):
    fsspec.register_implementation("gcs", Bucket, clobber=True)
    Bucket.objects |= {
        f"b/photos/{path.relative_to(photos)}": path.read_bytes() for path in photos.rglob("*.png")
    }
    jaxres.save(tiny, "gs://b/base")
    options = QUICK | {"checkpoint_every": 2, "quiet": False}
    local = jaxres.finetune(tiny, photos, out=tmp_path, **options)
    jaxres.finetune("gs://b/base", "gs://b/photos", out="gs://b/run", **options)
    assert not changed(jaxres.load("gs://b/run"), local.model)

    # As a preemption in the last save would leave it.
    for name in [
        name for name in Bucket.objects if any(end in name for end in ("result", "best", "last", "06/step"))
    ]:
        del Bucket.objects[name]
    jaxres.finetune("gs://b/base", "gs://b/photos", out="gs://b/run", **options)
    assert "Resuming gs://b/run from step 4" in capsys.readouterr().err
    assert jaxres.evaluate("gs://b/run", "gs://b/photos") == jaxres.evaluate(local.model, photos)
    assert jaxres.predict("gs://b/run", "gs://b/photos/val")[0]["image"] == "gs://b/photos/val/blue/0.png"
    jaxres.save(tiny, "gs://b/run", overwrite=True)
    assert {name.split("/")[2] for name in Bucket.objects if name.startswith("b/run/")} == {
        "model.json",
        "variables",
    }
