"""npz files, and tensorpack's ResNets in them."""

import io
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fuzzing
from helpers.support import changed, command, gap

import jaxres

pytestmark = pytest.mark.xdist_group("npz")
KINDS, MORE = ["bottleneck", "preact-basic", "caffe"], ["basic", "se", "preact"]
ARRAYS = {
    "a/kernel:0": np.arange(24, dtype="f4").reshape(2, 3, 4),
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "big-endian": np.arange(3, dtype=">f8"),
    "bfloat16": np.arange(3).astype(jnp.bfloat16),
    "scalar": np.array(True),
    "empty": np.zeros((0, 2), "f2"),
}


@pytest.fixture(scope="module")
def written(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorpack")
    oracle("tensorpack_models.py", folder, *KINDS, *MORE)
    return folder


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_of_numbers_are_read_and_objects_are_not_unpickled(save, tmp_path):
    save(tmp_path / "a.npz", **ARRAYS, text=np.array("words"), objects=np.array([{}, None]))
    tensors = jaxres.read_tensors(tmp_path / "a.npz")
    assert tensors.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        assert tensors[name].dtype.isnative
        assert tensors[name].dtype.name == array.dtype.name
        assert np.array_equal(tensors[name], array)


def test_a_pickled_dict_is_refused_with_the_way_to_save_it(tmp_path):
    np.savez(tmp_path / "a.npz", params={"kernel": np.ones(2)})
    with pytest.raises(jaxres.JaxresError, match=r"numpy\.savez\(path, \*\*tensors\)"):
        jaxres.read_tensors(tmp_path / "a.npz")


def test_pytorchs_names_bring_pytorchs_axis_order(tiny, tmp_path):
    kernel = np.arange(4 * 16, dtype="f4").reshape(4, 16)
    np.savez(tmp_path / "a.npz", **{"head.weight": kernel, "head.bias": np.ones(4, "f4")})
    model, _ = jaxres.restore(tiny, tmp_path / "a.npz", skip=["stem", "stage*"])
    assert np.array_equal(model.variables["params"]["head"]["kernel"], kernel.T)


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_gives_a_result_or_an_error(save, count, tmp_path):
    save(tmp_path / "a.npz", **ARRAYS)
    assert fuzzing.assert_survives(tmp_path / "a.npz", count=count)["refused"]


def test_a_damaged_header_under_a_whole_checksum_gives_a_result_or_an_error(tmp_path):
    def zipped(member):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr("a.npy", member)
        return buffer.getvalue()

    np.save(tmp_path / "a.npy", np.ones((2, 3)))
    whole = (tmp_path / "a.npy").read_bytes()
    (tmp_path / "a.npz").write_bytes(zipped(whole))
    huge = whole.replace(b"(2, 3), }" + b" " * 10, b"(2, 30000000000), }")
    deep = b"\x93NUMPY\x01\x00\x28\x23" + b"(" * 9000
    members = [*fuzzing.mutants(whole, 60), ("huge", huge), ("deep", deep)]
    assert fuzzing.assert_survives(tmp_path / "a.npz", cases=[(how, zipped(m)) for how, m in members])[
        "refused"
    ]


@pytest.mark.parametrize("kind", [*KINDS, *(pytest.param(kind, marks=pytest.mark.slow) for kind in MORE)])
def test_tensorpacks_logits_match(written, kind, capsys, record_property):
    facts, _ = command(capsys, "inspect", written / f"{kind}.npz")
    assert (facts["dialect"], facts["unused"]) == (
        "tensorpack-caffe" if kind == "caffe" else "tensorpack",
        [],
    )
    model = jaxres.load(written / f"{kind}.npz")
    with np.load(written / f"{kind}-expected.npz") as expected:
        found = [gap(model(expected[size]), expected[f"{size}_logits"]) for size in ("even", "odd")]
    record_property("gaps", found)
    assert max(found) < 1e-4


def test_stride_and_input_follow_the_dialect_and_the_assumption_is_shown(written, capsys):
    path, red = written / "bottleneck.npz", [np.full((224, 224, 3), (255, 0, 0), "u1")]
    trained = jaxres.load(path)
    assert "conversions from Caffe are 'tensorpack-caffe' (override: --dialect)" in capsys.readouterr().err
    converted = jaxres.load(path, dialect="tensorpack-caffe")
    assert not changed(trained, converted)
    assert [model.graph.by_name["stage2/block0/conv1"].layer.stride for model in (trained, converted)] == [
        1,
        2,
    ]
    assert gap(trained.preprocess(red)[0, 0, 0], (-0.406 / 0.225, -0.456 / 0.224, 0.515 / 0.229)) < 1e-6
    assert gap(converted.preprocess(red)[0, 0, 0], (-103.0626, -115.9029, 255 - 123.1516)) < 1e-6
