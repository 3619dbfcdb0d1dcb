"""A hint on the wiring of a finished graph, against the ResNet module built with that option."""

import numpy as np
import pytest
from helpers.support import assert_close, command, gap

import jaxres
from jaxres.graph.wiring import choices

SMALL = {"depths": (2, 2, 1), "widths": (8, 16, 32), "stem": (8,)}
X = np.random.default_rng(0).normal(size=(1, 33, 33, 3)).astype("f4")


def as_hints(options):
    return {name: value or "none" for name, value in options.items()}


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        (
            "resnet50",
            {},
            {"stride": "v1", "activation": "silu", "stem_pool": "zeros", "shortcut": "pool_conv"},
        ),
        ("resnet50", {"stride": "v1", "stem_pool": "zeros"}, {"stride": "end", "stem_pool": None}),
        ("resnet50", {"stride": "end", "stem_pool": None}, {"stride": "v1.5", "stem_pool": "ceil"}),
        ("resnet50", {"output_stride": 4}, {"output_stride": 8}),
        ("resnet18", {"output_stride": 8}, {"output_stride": 16}),
        ("resnet20", {}, {"shortcut": "pool_pad"}),
    ],
)
def test_a_saved_model_with_hints_is_the_one_made_so(tmp_path, name, before, after):
    model, expected = (jaxres.create(name, 3, **SMALL, **own) for own in (before, after))
    jaxres.save(model, tmp_path / "model")
    changed = jaxres.load(tmp_path / "model", **as_hints(after))
    assert gap(changed(X), expected.replace(variables=model.variables)(X)) < 1e-5
    assert all(choices.CHOICES[n].read(changed.graph) == str(value) for n, value in as_hints(after).items())


def test_a_file_with_a_graph_takes_them_as_flags(tmp_path, capsys):
    model = jaxres.create("resnet50", 3, **SMALL)
    jaxres.export(model, tmp_path / "model.onnx")
    command(
        capsys,
        "convert",
        tmp_path / "model.onnx",
        tmp_path / "out",
        "--stride",
        "V1",
        "--wiring",
        "epsilon=0.1",
    )
    changed = jaxres.load(tmp_path / "out")
    assert_close(changed, model, 0)
    assert changed.graph == jaxres.create("resnet50", 3, stride="v1", epsilon=0.1, **SMALL).graph


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"shortcut": "pad"}, "--shortcut pad does not fit this network. Give conv or pool_conv or max_conv"),
        ({"activation": "selu"}, "--activation selu does not fit"),
        ({"wiring": {"blockend": "sum"}}, "no choice 'blockend'.*block_end"),
        ({"wiring": "strides=1-2"}, "a 1 or a 2 for each stage, as in 1-2-2"),
        ({"wiring": "identity_input=activated"}, "does not apply to this network"),
        ({"output_stride": 32}, "only 16 times"),
    ],
)
def test_a_hint_that_does_not_fit_is_named(tmp_path, hints, message):
    jaxres.save(jaxres.create("resnet50", 3, **SMALL), tmp_path / "model")
    with pytest.raises(jaxres.JaxresError, match=message):
        jaxres.load(tmp_path / "model", **hints)
