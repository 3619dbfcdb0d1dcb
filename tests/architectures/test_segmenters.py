"""PSPNet and ICNet: their sizes, their backbones, and TensorFlow's files."""

import jax
import numpy as np
import pytest
from helpers import networks, scenes
from helpers.support import changed, command, flat, gap, images, refusal, tiny_model

import jaxres
from jaxres.architectures import ICNet, PSPNet, ResNet
from jaxres.graph import backbone
from jaxres.tasks import segmenter

pytestmark = pytest.mark.xdist_group("segmentation files")


@pytest.mark.parametrize(
    ("name", "options", "published"),
    [("pspnet50", {}, 46.53e6), ("icnet", {}, 26.82e6), ("icnet", {"filter_scale": 0.5}, 6.71e6)],
)
def test_the_published_parameter_counts(name, options, published):
    assert jaxres.create(name, 19, **options).params == pytest.approx(published, rel=0.02)


@pytest.mark.parametrize(
    "options", [{}, {"stride": "v1"}, {"name": "resnet50"}, {"name": "resnet50", "stride": "end"}]
)
def test_a_finer_output_stride_computes_the_old_map_at_the_old_places(options):
    model = jaxres.cut(tiny_model(depths=(1, 2, 2), widths=(8, 16, 32), size=49, **options), "stage3")
    finer = model.replace(network=backbone.with_output_stride(model.graph, 4))
    assert gap(np.asarray(finer(images(2, (49, 49))))[:, ::4, ::4], model(images(2, (49, 49)))) < 1e-5


@pytest.mark.parametrize("kind", [PSPNet, ICNet])
def test_they_are_flax_modules_on_a_module(kind):
    module, x = kind(ResNet((((8, 8),), ((16, 16),)), stem=(8,)), 5), images(1, (38, 50))
    outputs, variables = jax.jit(module.init_with_output)(jax.random.key(0), x)
    assert outputs["logits"].shape == (1, 38, 50, 5)
    model = jaxres.from_module(module, variables)
    assert gap(model(x), outputs["logits"]) < 1e-5
    assert (model.preprocessing.crop, model.preprocessing.squash) == (1, True)


@pytest.mark.parametrize("name", ["pspnet", "icnet"])
@pytest.mark.parametrize("kind", ["pre-activation", "weightless", "se-d", "pspnet", "icnet", "caffe", "onnx"])
def test_any_backbone_pruned_or_imported_keeps_its_weights(name, kind, request):
    if kind in networks.KINDS:
        source = jaxres.prune(networks.network(kind), keep=0.5)
    else:
        folder = request.getfixturevalue("real_data") / "checkpoints" / kind
        source = jaxres.load(next(folder.glob(f"*.{kind}*")))
    model, _ = segmenter.on(source, name, ["a", "b"], 0)
    assert not changed(*(jaxres.select(own, ["stem", "stage*"]) for own in (model, source)))
    assert model.graph.shapes((70, 90))[model.graph.outputs["logits"]] == (70, 90, 2)


@pytest.fixture(scope="module")
def written(oracle, tmp_path_factory):
    oracle("tf_segmentation.py", folder := tmp_path_factory.mktemp("tf"))
    return folder


@pytest.mark.parametrize("name", ["pspnet", "icnet", "icnet-old"])
def test_tensorflows_files_give_its_logits(written, name):
    with np.load(written / "expected.npz") as expected:
        found = jaxres.load(written / name).features(expected["images"], ["logits", "aux_logits"])
        gaps = gap(found["logits"], expected[name]), gap(found["aux_logits"], expected[f"{name}-aux"])
    print(name, gaps)
    assert max(gaps) < 1e-5


def test_an_auxiliary_head_that_pruning_forgot_is_named_with_its_rule(written, tmp_path, capsys):
    arguments = [
        "finetune",
        scenes.write(tmp_path / "data"),
        "--from",
        written / "forgotten",
        "--out",
        tmp_path / "run",
    ]
    message = refusal(capsys, *arguments)
    assert "AuxOutput/weights is (1, 1, 512, 3), not (1, 1, 256, 3)" in message
    assert "--skip aux_head" in message
    _, notices = command(
        capsys, *arguments, "--skip", "aux_head", "--max-steps", 1, "--no-report", "--size", 65
    )
    assert "Keeping the head" in notices
    assert flat(jaxres.load(tmp_path / "run").variables)["params/aux_head/kernel"].shape == (1, 1, 256, 3)
