"""Trees of arrays in plain pickles."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import core, nnx
from helpers import fuzzing
from helpers.support import changed, refusal

import jaxres
from jaxres import files
from jaxres.formats import detect

KERNEL = np.arange(72, dtype="f4").reshape(3, 3, 2, 4)


def dumped(path, value, protocol=None):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_of_numpy_and_jax_come_in_the_files_order(tmp_path, protocol):
    layer = {"kernel": jnp.asarray(KERNEL), "bias": jnp.arange(4, dtype="bfloat16")}
    tree = {"params": core.freeze({"z": layer}), "a": [KERNEL.transpose(1, 0, 3, 2)], "step": 3}
    tensors = jaxres.read_tensors(path := dumped(tmp_path / "tree", tree, protocol))
    expected = {f"params/z/{name}": value for name, value in tree["params"].unfreeze()["z"].items()}
    expected["a/0"] = tree["a"][0]
    assert [(k, v.dtype, v.tolist()) for k, v in tensors.items()] == [
        (k, v.dtype, v.tolist()) for k, v in expected.items()
    ]
    assert not detect.open_tensors(files.Path(path)).outputs_first


def test_haikus_parameters_and_state(tmp_path):
    def flat_mapping(value):
        return b"chaiku._src.data_structures\nFlatMapping\n" + pickle.dumps(value, 2)[2:-1] + b"\x85R"

    params, state = {"net/~/conv": {"w": KERNEL}}, {"net/~/bn/~/mean_ema": {"average": np.ones((1, 1, 1, 4))}}
    (tmp_path / "tree").write_bytes(b"\x80\x02" + flat_mapping(params) + flat_mapping(state) + b"\x86.")
    file = detect.open_tensors(files.Path(tmp_path))
    assert (list(file.entries), file.outputs_first) == (
        ["0/net/~/conv/w", "1/net/~/bn/~/mean_ema/average"],
        False,
    )


def test_nnxs_state(tmp_path):
    state = nnx.State(
        {"conv": {"kernel": nnx.Param(jnp.asarray(KERNEL))}, "bn": {"mean": nnx.BatchStat(KERNEL[0])}}
    )
    tensors = jaxres.read_tensors(dumped(tmp_path / "state", state))
    assert not changed(tensors, {"conv/kernel": KERNEL, "bn/mean": KERNEL[0]})


def test_a_dict_that_numpy_saved(tmp_path):
    np.save(tmp_path / "tree.npy", {"conv": {"kernel": KERNEL}})
    assert not changed(jaxres.read_tensors(tmp_path / "tree.npy"), {"conv/kernel": KERNEL})


def test_python_2s_text_protocol(tmp_path):
    values = np.float32([1.5, -2e-3])
    dtype = b"cnumpy\ndtype\n(S'f4'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntb"
    state = b"(I1\n(I2\nt" + dtype + b"I00\nS" + repr(values.tobytes())[1:].encode() + b"\ntb"
    array = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR" + state
    (tmp_path / "old").write_bytes(b"(dp0\nS'fc_b'\n" + array + b"s.")
    assert not changed(jaxres.read_tensors(tmp_path / "old"), {"fc_b": values})


def test_a_scripts_other_pickles_are_no_checkpoints(tmp_path, capsys):
    assert "without any tensor" in refusal(capsys, "inspect", dumped(tmp_path / "labels.pkl", ["a", "b"]))
    dumped(tmp_path / "history.pkl", {"loss": np.ones(3)})
    np.savez(tmp_path / "weights.npz", kernel=KERNEL)
    assert list(jaxres.read_tensors(tmp_path)) == ["kernel"]


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_damage_gives_a_result_or_an_error(tmp_path, protocol):
    tree = core.freeze(
        {"kernel": jax.device_put(KERNEL[:1, :1]), "other": KERNEL[:2, :2].transpose(1, 0, 3, 2)}
    )
    assert fuzzing.assert_survives(dumped(tmp_path / "tree", tree, protocol), count=120)["refused"]
