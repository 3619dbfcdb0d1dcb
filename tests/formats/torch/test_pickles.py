"""PyTorch files whose pickles are hostile or odd. They are put together here, without PyTorch."""

import functools
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
from helpers import fuzzing

import jaxres

VALUES = np.arange(6, dtype="<f4")


def literal(value):
    """The instructions that push plain data."""
    return pickle.dumps(value, 2)[2:-1]


def tensor(shape=(2, 3), strides=(3, 1), offset=0):
    storage = (
        b"(" + literal("storage") + b"ctorch\nFloatStorage\n" + literal("0") + literal("cuda:0") + b"K\x06tQ"
    )
    view = literal(offset) + literal(shape) + literal(strides)
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"\x89NtR"


def mapping(**items):
    return b"}(" + b"".join(literal(key) + value for key, value in items.items()) + b"u"


def doubled(start, times):
    """A pair of references to a pair of references, and so on."""
    return start + b"2\x86" * times


@pytest.fixture
def write(tmp_path):
    def write(instructions, compression=zipfile.ZIP_STORED, values=VALUES, byteorder="little"):
        with zipfile.ZipFile(tmp_path / "model.pth", "w", compression) as archive:
            archive.writestr("model/data.pkl", b"\x80\x02" + instructions + b".")
            archive.writestr("model/data/0", values.tobytes())
            archive.writestr("model/byteorder", byteorder)
        return tmp_path / "model.pth"

    jaxres.read_tensors(write(tensor()))  # So that imports do not count as the memory of a later read.
    return write


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_nothing_is_executed_or_imported(write, tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    (tmp_path / "planted.py").write_text(f"open({str(mark)!r}, 'w').close()\nclass Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    calls = [Call(os.mkdir, (str(mark),)), Call(exec, (f"open({str(mark)!r}, 'w').close()",))]
    path = write(mapping(calls=literal(calls), thing=b"cplanted\nThing\n)\x81", weight=tensor()))
    tensors = jaxres.read_tensors(path)
    assert {name: value.tolist() for name, value in tensors.items()} == {"weight": [[0, 1, 2], [3, 4, 5]]}
    assert not mark.exists()


def test_a_big_endian_file_gives_the_same_values(write):
    path = write(mapping(weight=tensor()), values=VALUES.astype(">f4"), byteorder="big")
    assert jaxres.read_tensors(path)["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_python_2s_ordered_dict_is_read(write):
    path = write(b"ccollections\nOrderedDict\n]]U\x06weighta" + tensor((6,), (1,)) + b"aa\x85R")
    assert jaxres.read_tensors(path)["weight"].tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    "extra",
    [b"]2a", doubled(b"N", 150), b"}" + doubled(b"N", 150) + b"Ns", b"Nr" + struct.pack("<I", 2**31 - 1)],
    ids=["cycle", "doubling", "doubling-key", "huge-memo-index"],
)
def test_what_would_stall_pythons_unpickler_is_passed_over(write, extra):
    assert list(fuzzing.attempt(write(mapping(extra=extra, weight=tensor())), fuzzing.SLACK)) == ["weight"]


def copies_of_an_array(count):
    """Arrays that all take their bytes from one place in the memo."""
    dtype = b"cnumpy\ndtype\n" + literal(("u1", False, True)) + b"R" + literal((3, "|")) + b"br\xff\0\0\0"
    data = b"B" + struct.pack("<I", 200_000) + bytes(200_000) + b"r\xfe\0\0\0"
    array = b"cnumpy\n_frombuffer\n(h\xfeh\xff" + literal((200_000,)) + literal("C") + b"tR"
    return b"(" + dtype + data + array * count + b"t"


@pytest.mark.parametrize(
    ("instructions", "message"),
    [
        (tensor() + b"\x85" * 20_000, "nest more than 200 deep"),
        (doubled(tensor(), 60), "repeat without end"),
        (tensor((2**20, 2**20), (0, 0)), "far more than it holds"),
        (copies_of_an_array(50), "more bytes than it holds"),
        (tensor((2, 4), (3, 1)), "beyond its storage"),
        (tensor(offset=1), "beyond its storage"),
        (tensor(strides=(-3, 1)), "impossible shape"),
        (b"\x8e" + struct.pack("<Q", 2**40), "damaged"),
        (b"\x82\x01", "instruction EXT1"),
        (b"ctorch._utils\n_rebuild_qtensor\n)R", "quantised"),
        (b"ctorch.ao.nn.quantized.dynamic.modules.linear\nLinear\n)\x81", "quantised"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_claims_too_much_is_refused_within_the_cap(write, instructions, message):
    error = fuzzing.attempt(write(instructions), fuzzing.SLACK)
    assert isinstance(error, jaxres.JaxresError)
    assert message in str(error)


def test_a_pickle_that_unpacks_to_far_more_than_the_file_is_refused(write):
    path = write(b"]" * 20_000_000, zipfile.ZIP_DEFLATED)
    assert "unpacks to more" in str(fuzzing.attempt(path, fuzzing.SLACK))


def test_a_pickle_of_millions_of_instructions_is_refused(write):
    with pytest.raises(jaxres.JaxresError, match=r"more than 1,0[\d,]+ instructions"):
        jaxres.read_tensors(write(b"N" * 2_000_000))


def test_damage_under_a_whole_checksum_gives_a_result_or_an_error(write):
    arrays = literal({"array": np.eye(2), "scalar": np.float32(1), "call": functools.partial(max, 1)})
    whole = mapping(weight=tensor(), nested=mapping(part=tensor((2,), (2,), 1)), arrays=arrays)
    outcomes = [fuzzing.attempt(write(mutant), fuzzing.SLACK) for _, mutant in fuzzing.mutants(whole, 200)]
    assert {type(outcome) for outcome in outcomes} == {dict, jaxres.JaxresError}


def test_a_large_file_is_read_in_little_more_than_its_size(write):
    values = np.arange(4_000_000, dtype="<f4")
    path = write(mapping(**{name: tensor((len(values),), (1,)) for name in "abcd"}), values=values)
    tensors = fuzzing.attempt(path, 1.5 * values.nbytes)
    assert all(np.array_equal(tensors[name], values) for name in "abcd")
