"""Checkpoints as people committed them, with no hint, against the scores of their own repositories' code."""

import numpy as np
import pytest

import jaxres

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def sample(real_data):
    folders = sorted((real_data / "cifar10/test").iterdir())
    return [jaxres.read_image(path) for folder in folders for path in sorted(folder.iterdir())[:50]]


@pytest.mark.parametrize(
    ("name", "top1"),
    [
        ("wild/shortcut-and-fc.pth", 82.0),
        ("checkpoints/keras/cifar10-resnet20.h5", 91.52),
        pytest.param("wild/cells.ckpt", 91.6, marks=SLOW),
        pytest.param("wild/wide-shortcut.pth", 91.2, marks=SLOW),
        pytest.param("wild/layers-2n.pth", 91.8, marks=SLOW),
        pytest.param("wild/flat-blocks.pth", 86.2, marks=SLOW),
        pytest.param("wild/bare-stem.model", 91.8, marks=SLOW),
        pytest.param("wild/distiller.pth.tar", 91.2, marks=SLOW),
        pytest.param("wild/course-lightning.ckpt", 89.2, marks=SLOW),
    ],
)
def test_it_scores_as_with_its_own_code(real_data, sample, name, top1):
    model = jaxres.load(real_data / name)
    predicted = np.asarray(model(model.preprocess(sample))).argmax(1)
    assert abs(100 * np.mean(predicted == np.arange(500) // 50) - top1) <= 1.5


@SLOW
def test_projections_in_every_block_and_no_stride(real_data):
    """Its code passes the stride where the block takes the flag for a projection."""
    graph = jaxres.load(real_data / "wild/spare-projections.pt").graph
    assert sum(name.endswith("shortcut/conv") for name in graph.by_name) == 9
    assert graph.shapes((32, 32))["stage3/block2/out"] == (32, 32, 64)
