"""The cache of decoded images: private, bounded, and never a cause of other pixels."""

import collections
import errno
import os
import shutil
import stat

import numpy as np
import psutil
import pytest
from PIL import Image

from jaxres.data import disk_cache, images
from jaxres.data.disk_cache import Disk
from jaxres.data.reader import Budget, Reader
from jaxres.preprocessing import Preprocessing

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 21, 23, 3), "u1")
NAMES = [f"{number}.png" for number in range(len(PIXELS))]
Usage = collections.namedtuple("Usage", "free")
Mount = collections.namedtuple("Mount", "mountpoint fstype")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        Image.fromarray(pixels).save(tmp_path / name)
    monkeypatch.setenv("JAXRES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "_SPARE_FOLDER", tmp_path / "spare")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [Mount("/", "ext4")])
    return tmp_path / "cache/images"


@pytest.fixture
def run(tmp_path):
    """A run's reader, which counts what it decodes."""

    class Counting(Reader):
        decoded = 0

        def _decode(self, data, name):
            self.decoded += 1
            return super()._decode(data, name)

        def epoch(self, expected=PIXELS):
            before = self.decoded
            assert np.array_equal(list(map(self, NAMES)), expected)
            return self.decoded - before

    def run(name="set", count=10):
        reader = Counting(images.Files(str(tmp_path)), Preprocessing(), 100)
        reader.keep_in(Budget(0), Disk.found().open(name, count, PIXELS.size))
        return reader

    return run


def test_an_image_is_decoded_once_for_all_epochs_and_runs(run):
    first, second = run(), run()
    assert (first.epoch(), first.epoch(), run().epoch()) == (10, 0, 0)
    assert (second.epoch(), second.epoch(), run(count=20).epoch()) == (10, 0, 0)  # It began beside the first.
    plain = Reader(first._fetch, Preprocessing(), 100)
    assert run(count=20).inspect(NAMES[0])[1:] == plain.inspect(NAMES[0])[1:]


def test_only_its_owner_can_read_it(run, folder):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    run().epoch()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [
        0o700,
        0o600,
        0o600,
    ]


def test_a_folder_of_someone_elses_is_not_used(monkeypatch):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert Disk.found() is None


def test_a_home_on_the_network_is_passed_over(tmp_path, monkeypatch):
    mounts = [Mount("/", "ext4"), Mount(str(tmp_path / "cache"), "nfs4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert Disk.found().folder.parent == tmp_path / "spare"


def test_a_changed_file_is_decoded_again_whatever_its_time(run, tmp_path):
    run().epoch()
    before, changed = os.stat(tmp_path / NAMES[3]), PIXELS.copy()
    changed[3] = 255 - changed[3]
    Image.fromarray(changed[3]).save(tmp_path / NAMES[3])
    os.utime(tmp_path / NAMES[3], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run().epoch(changed) == 1


@pytest.mark.parametrize("suffix", ["pixels", "index"])
@pytest.mark.parametrize("damage", ["a bit", "zeros", "noise", "cut off", "emptied", "deleted"])
def test_damage_before_or_during_a_run_costs_only_time(run, folder, suffix, damage):
    running, path = run(), folder / f"set.{suffix}"
    running.epoch(), running.epoch()
    data = bytearray(path.read_bytes())
    data[17] ^= damage == "a bit"
    others = {"zeros": bytes(len(data)), "noise": np.random.default_rng(0).bytes(len(data)), "emptied": b""}
    path.write_bytes((others | {"cut off": data[: len(data) // 2 + 3]}).get(damage, data))
    if damage == "deleted":
        path.unlink()
    assert run(count=30).epoch() > 0
    running.epoch()
    assert run(count=30).epoch() == 0


def test_it_takes_at_most_a_tenth_of_the_free_disk_and_older_sets_make_room(run, folder, monkeypatch):
    def taken():
        return sum(path.stat().st_size for path in folder.iterdir())

    monkeypatch.setattr(shutil, "disk_usage", lambda _: Usage(100_000 - taken()))
    for name in ("old", "new", "new"):
        reader = run(name)
        reader.epoch()
        assert reader.epoch() == 4
        assert 0 < taken() <= (100_000 - taken()) / 10
    assert {path.stem for path in folder.iterdir()} == {"new"}


@pytest.mark.parametrize("short_first", [False, True])
def test_a_disk_that_fills_up_costs_only_time(run, monkeypatch, short_first):
    def full(descriptor, parts):
        if short_first and not os.fstat(descriptor).st_size:
            return os.write(descriptor, parts[0][:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    reader = run()
    monkeypatch.setattr(os, "writev", full)
    assert (reader.epoch(), reader.epoch(), run().epoch()) == (10, 10, 10)


def test_a_disk_that_is_slower_than_decoding_is_left_alone(run, monkeypatch, capsys):
    reader = run()
    reader.epoch()
    clock = iter(range(10**6))
    monkeypatch.setattr(disk_cache.time, "perf_counter", lambda: next(clock))
    assert [reader.epoch() for _ in range(30)][::29] == [0, 10]
    assert capsys.readouterr().err.count("slower than decoding") == 1
