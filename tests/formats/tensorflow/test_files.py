"""Reading TensorFlow's checkpoints, V1 and V2, against the files and values of TensorFlow itself."""

import shutil

import google_crc32c
import numpy as np
import pytest
from helpers import fuzzing, tf_files
from helpers.support import command, refusal
from helpers.tf_files import block, snappy, table, varint

import jaxres
from jaxres.formats.tensorflow import records as tf_records
from jaxres.formats.tensorflow.table import Table

pytestmark = pytest.mark.xdist_group("tensorflow")
TABLES = {1: "model.ckpt", 2: "model.ckpt.index"}
DATA = "model.ckpt.data-00000-of-00001"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def copy(oracle, tmp_path_factory, tmp_path):
    """Copies one of the oracle's folders, so that a test can damage it."""
    return lambda name: shutil.copytree(
        tf_files.written(oracle, tmp_path_factory) / "files" / name, tmp_path / name
    )


def assert_reads(source, folder):
    found = {f"{name} {a.dtype} {a.shape}": a.tobytes() for name, a in jaxres.read_tensors(source).items()}
    with np.load(folder / "expected.npz") as expected:
        assert found == {key: value.tobytes() for key, value in expected.items()}


def assert_refused(source, match):
    error = fuzzing.attempt(source, fuzzing.SLACK)
    assert isinstance(error, jaxres.JaxresError)
    assert match in str(error)


def records(path):
    return {key: bytes(value) for key, value in Table(str(path)).items()}


def edit(path, key, kind, change):
    """Changes one record's message, and mends the table's checksums."""
    found = records(path)
    message = tf_records.parse(kind, found[key])
    change(message)
    path.write_bytes(table(block((found | {key: message.SerializeToString()}).items())))


@pytest.mark.parametrize(
    ("name", "count", "values", "total"),
    [
        ("tf-v1/2LModel.ckpt", 4, 79_510, 6314.65158257),
        ("tf-v1/2_12.ckpt", 108, 347_240, 109096.67883980),
        ("tf-v2/model.ckpt-27524", 259, 936_213, 54621.58523802),
    ],
)
def test_real_files_have_the_sums_that_tensorflow_reads(real_data, name, count, values, total):
    tensors = jaxres.read_tensors(real_data / "checkpoints" / name).values()
    assert (len(tensors), sum(tensor.size for tensor in tensors)) == (count, values)
    assert sum(np.abs(tensor.astype("f8")).sum() for tensor in tensors) == pytest.approx(
        total, abs=1e-7, rel=0
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["types", "slices", "blocks", "saver"])
def test_every_tensor_is_read_bit_for_bit(copy, kind, version):
    folder = copy(f"{kind}-v{version}")
    assert_reads(folder, folder)


@pytest.mark.parametrize("version", [1, 2])
def test_any_file_or_the_prefix_names_a_sharded_checkpoint(copy, version):
    folder = copy(f"saver-v{version}")
    own = [path.name for path in folder.glob("model.ckpt-1000*")]
    assert sum(name.endswith("-of-00002") for name in own) == 2
    for name in [*own, "checkpoint", "model.ckpt-1000"]:
        assert_reads(folder / name, folder)
    assert jaxres.read_tensors(folder / "model.ckpt-900")["global_step"] == 900


@pytest.mark.parametrize(
    "name", ["", "saved_model.pb", "variables", "variables/variables", "variables/variables.index"]
)
def test_a_saved_model_gives_its_variables(copy, name):
    folder = copy("saved-model")
    assert_reads(folder / name, folder)


def test_a_folder_that_was_moved_from_another_system_still_names_its_newest(copy):
    folder = copy("saver-v2")
    (folder / "checkpoint").write_bytes(b'model_checkpoint_path: "C:\\\\caf\\303\\251\\\\model.ckpt-900"\r\n')
    assert jaxres.read_tensors(folder)["global_step"] == 900


@pytest.mark.parametrize("version", [1, 2])
def test_several_checkpoints_without_a_state_file_are_not_chosen_among(copy, version):
    folder = copy(f"saver-v{version}")
    (folder / "checkpoint").unlink()
    assert_refused(folder, "several checkpoints")
    for path in folder.glob("model.ckpt-900*"):
        path.unlink()
    assert_reads(folder, folder)


def test_the_format_is_known_by_content(copy):
    folder = copy("types-v1")
    assert_reads((folder / "model.ckpt").rename(folder / "weights.safetensors"), folder)


@pytest.mark.parametrize("version", [1, 2])
def test_snappy_blocks_are_read(copy, version):
    path = copy(f"types-v{version}") / TABLES[version]
    path.write_bytes(table(snappy(block(records(path).items())), compression=1))
    assert_reads(path, path.parent)


def test_a_big_endian_machines_checkpoint_is_swapped(tmp_path):
    data, message = np.array([1.5, -2], ">f4").tobytes(), tf_records.messages()
    crc = google_crc32c.value(data)
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    location = message["Location"](type=1, shape={"axes": [{"size": 2}]}, size=8, checksum=masked)
    found = {b"": message["Header"](shards=1, big_endian=True), b"x": location}
    (tmp_path / TABLES[2]).write_bytes(table(block((k, v.SerializeToString()) for k, v in found.items())))
    (tmp_path / DATA).write_bytes(data)
    assert jaxres.read_tensors(tmp_path)["x"].tolist() == [1.5, -2]


def test_an_index_alone_is_inspected_but_not_read(copy, capsys):
    folder = copy("slices-v2")
    (folder / DATA).unlink()
    facts, _ = command(capsys, "inspect", folder)
    assert facts["format"] == "tensorflow"
    assert facts["entries"] == [{"name": "grid", "shape": [200, 3], "dtype": "float32"}]
    assert_refused(folder, f"The weights are in {DATA}, which is missing")


@pytest.mark.parametrize(
    ("kind", "removed", "opened", "message"),
    [
        (
            "saver-v2",
            "*1000.index",
            "model.ckpt-1000.data-00001-of-00002",
            "model.ckpt-1000.index, which is missing",
        ),
        ("saver-v2", "*1000.index", "model.ckpt-1000.meta", "holds only a graph"),
        ("saver-v2", "*1000.index", "checkpoint", "model.ckpt-1000, which is missing"),
        ("saver-v2", "*1000.data-00001*", "", "model.ckpt-1000.data-00001-of-00002, which is missing"),
        ("saver-v1", "*1000-00001*", "", "model.ckpt-1000-00001-of-00002"),
        ("saved-model", "variables/*", "saved_model.pb", "holds only a graph"),
    ],
)
def test_a_missing_file_is_named(copy, kind, removed, opened, message):
    folder = copy(kind)
    for path in folder.glob(removed):
        path.unlink()
    assert_refused(folder / opened, message)


@pytest.mark.parametrize(("version", "name"), [(1, TABLES[1]), (2, TABLES[2]), (2, DATA)])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"", "is empty"),
        (None, "incomplete"),
    ],
)
def test_a_failed_download_is_called_what_it_is(copy, capsys, version, name, content, message):
    path = copy(f"slices-v{version}") / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] if content is None else content)
    assert_refused(path.parent / "model.ckpt", message)
    assert_refused(path, message)
    assert name == DATA or message in refusal(capsys, "inspect", path)


@pytest.mark.parametrize(("version", "name"), [(1, TABLES[1]), (2, TABLES[2]), (2, DATA)])
def test_one_wrong_bit_fails_a_checksum(copy, version, name):
    path = copy(f"slices-v{version}") / name
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    assert_refused(path, "checksum")


@pytest.mark.parametrize(("version", "name"), [(1, TABLES[1]), (2, TABLES[2]), (2, DATA)])
@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=pytest.mark.slow)])
def test_random_damage_never_changes_what_is_read(copy, version, name, count):
    outcomes = fuzzing.assert_survives(copy(f"slices-v{version}") / name, count=count, same=True)
    assert outcomes["refused"] > count / 2


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["types", "slices"])
@pytest.mark.parametrize("count", [40, pytest.param(1500, marks=pytest.mark.slow)])
def test_random_damage_under_right_checksums_is_survived(copy, kind, version, count):
    path = copy(f"{kind}-v{version}") / TABLES[version]
    found = records(path)
    data, index = block(found.items()), block([(b"\xff", varint(0) + varint(len(block(found.items()))))])

    def cases():
        yield from ((f"block: {how}", table(new)) for how, new in fuzzing.mutants(data, count))
        yield from (
            (f"Snappy: {how}", table(new, 1)) for how, new in fuzzing.mutants(snappy(data), count // 2)
        )
        yield from (
            (f"index: {how}", table(data, index=new)) for how, new in fuzzing.mutants(index, count // 4)
        )
        for seed, (key, value) in enumerate(found.items()):
            for how, new in fuzzing.mutants(value, count // (len(found) if key else 2), seed):
                yield f"{key}: {how}", table(block((found | {key: new}).items()))

    assert fuzzing.assert_survives(path, cases=cases())["refused"] > count


def test_a_damaged_state_file_is_survived(copy):
    folder = copy("saver-v2")
    assert fuzzing.assert_survives(folder / "checkpoint", source=folder).keys() == {"read", "refused"}


def grow(shape, size=2**40):
    shape.axes[0].size = size


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entry: grow(entry.shape), "not that of its shape"),
        (lambda entry: grow(entry.shape, -1), "impossible shape"),
        (lambda entry: grow(entry.shape, 2**62), "impossible shape"),
        (lambda entry: [entry.shape.axes.add(size=1) for _ in range(99)], "impossible shape"),
        (lambda entry: (grow(entry.shape), setattr(entry, "size", 12 * 2**40)), "where its index needs"),
        (lambda entry: setattr(entry, "offset", -4), "impossible place"),
        (lambda entry: setattr(entry, "shard", 7), "impossible place"),
        (lambda entry: setattr(entry, "type", 24), "type 24"),
    ],
)
def test_an_index_that_lies_is_refused(copy, change, message):
    path = copy("types-v2") / TABLES[2]
    edit(path, b"float32", "Location", change)
    assert_refused(path, message)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: grow(tensor.shape),
        lambda tensor: tensor.slices.pop(),
        lambda tensor: setattr(tensor.slices[0].extents[0], "length", 2**40),
    ],
)
def test_slices_that_are_not_the_whole_are_refused(copy, version, change):
    path = copy(f"slices-v{version}") / TABLES[version]
    if version == 1:
        edit(path, b"", "Record", lambda record: change(record.contents.tensors[0]))
    else:
        edit(path, b"grid", "Location", change)
    assert_refused(path, "slices of grid")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table(varint(2**32 - 1) + b"\0a", compression=1), "impossible size"),
        (table(block([]), compression=9), "unknown compression"),
        (table(block([]), index=block([(b"", varint(0) + varint(2**50))])), "beyond its end"),
        (table(block([]), index=block([(b"", varint(0) + varint(8))] * 9)), "overlap"),
        (
            table(block([(b"", b"\x0a" + varint(50_000) + b"\x7b" * 50_000)])),
            "cannot be parsed",
        ),  # Nested groups.
        # Each record of 5 bytes repeats a key of 10,000.
        (
            table(block([(b"k" * 10_000, b"")])[:-8] + (varint(10_000) + b"\1\0k") * 9_000 + block([])),
            "malformed",
        ),
    ],
    ids=["snappy", "compression", "size", "overlap", "nesting", "keys"],
)
def test_a_table_that_lies_is_refused(tmp_path, content, message):
    (tmp_path / "model.ckpt").write_bytes(content)
    tf_records.messages()
    assert_refused(tmp_path / "model.ckpt", message)


def test_one_large_v1_tensor_takes_less_than_three_times_its_file(tmp_path):
    values, record = np.arange(2**21, dtype="f4"), tf_records.messages()["Record"]
    listing = {"name": b"x", "type": 1, "shape": {"axes": [{"size": 2**21}]}, "slices": [{"extents": [{}]}]}
    found = {
        b"": record(contents={"tensors": [listing]}),
        b"\0x\0\1\1\1\x80\x7f": record(piece={"values": {"floats": values.tobytes()}}),
    }
    path = tmp_path / "model.ckpt"
    path.write_bytes(table(block((key, value.SerializeToString()) for key, value in found.items())))
    jaxres.read_tensors(path)
    np.testing.assert_array_equal(fuzzing.attempt(path, 3 * path.stat().st_size)["x"], values)
