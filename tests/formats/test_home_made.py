"""Home-made networks whose shapes suggest another wiring than they have."""

import numpy as np
import pytest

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
