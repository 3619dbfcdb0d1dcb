"""Home-made networks whose shapes suggest another wiring than they have."""

import numpy as np
import pytest
import safetensors.numpy

import jaxres


@pytest.fixture(scope="module")
def written(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    oracle("torch_variants.py", folder)
    return folder


@pytest.mark.parametrize("name", ["second_stride", "wide_tail", "late_head_norm", "pyramid"])
def test_a_variant_gives_its_logits(written, name):
    expected = np.load(written / f"{name}.npz")
    np.testing.assert_allclose(jaxres.load(written / f"{name}.pth")(expected["x"]), expected["y"], atol=1e-4)


def changed(written, path, name, change):
    tensors = jaxres.read_tensors(written / "wide_tail.pth")
    safetensors.numpy.save_file({**tensors, name: change(tensors[name])}, path)
    return path


def test_a_wiring_that_is_given_and_does_not_fit_is_said_not_to(written, tmp_path, capsys):
    path = changed(written, tmp_path / "w.safetensors", "3.1.main.1.running_mean", lambda mean: mean + 3)
    jaxres.load(path, activation="relu")
    assert "do not fit the network from 3.1.main.1 on" in capsys.readouterr().err


def test_diverged_weights_are_not_blamed_on_the_wiring(written, tmp_path):
    path = changed(written, tmp_path / "w.safetensors", "3.2.main.0.weight", lambda kernel: kernel * np.nan)
    assert np.isnan(jaxres.load(path)(np.ones((1, 32, 32, 3), np.float32))).all()


def test_a_wrappers_classifier_follows_the_backbones_own_dense_layer(tmp_path):
    inner = jaxres.create("resnet18", num_classes=12, widths=(4, 4, 8, 8), stem=(4,))
    jaxres.export(inner, tmp_path / "inner" / "model.safetensors")
    tensors = {
        f"net.{k}": v for k, v in jaxres.read_tensors(tmp_path / "inner" / "model.safetensors").items()
    }
    rng = np.random.default_rng(0)
    weight, x = (rng.normal(size=shape).astype(np.float32) for shape in ((3, 12), (2, 32, 32, 3)))
    safetensors.numpy.save_file({**tensors, "cls.weight": weight}, tmp_path / "outer.safetensors")
    expected = np.maximum(inner(x), 0) @ weight.T
    np.testing.assert_allclose(jaxres.load(tmp_path / "outer.safetensors")(x), expected, atol=1e-5)
