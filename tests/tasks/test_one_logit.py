"""A head of one logit. The answers are the sigmoid's arithmetic and scikit-learn's scores."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from helpers.support import QUICK, command, gap, plain_model, refusal, tiny_model
from helpers.swatches import swatches, write
from sklearn import metrics

import jaxres
from jaxres import layers
from jaxres.surgery import trees

PIXELS, WEIGHTS, TINTS = swatches(32)
IS_WARM = np.array(TINTS) == "warm"  # The second class, in sorted order.


def logits(model):
    return np.asarray(model(model.preprocess(PIXELS)), "f8")[:, 0]


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


@pytest.fixture(scope="module")
def lone():
    """Its logit is positive for half of the images."""
    model = tiny_model(num_classes=1)
    bias = model.variables["params"]["head"]["bias"] - np.float32(np.median(logits(model)))
    return model.replace(variables=trees.update(model.variables, {"params/head/bias": bias}))


@pytest.fixture(scope="module")
def file(lone, tmp_path_factory):
    path = tmp_path_factory.mktemp("lone") / "lone.safetensors"
    jaxres.export(lone, path)
    return path


def assert_predicts(source, shares, names, **options):
    found = jaxres.predict(source, PIXELS, **options)
    assert [own["label"] for own in found] == [names[int(share > 0.5)] for share in shares]
    assert gap([own["probability"] for own in found], np.maximum(shares, 1 - shares)) < 1e-5


def test_predict_gives_two_classes_or_the_value(lone, file, tmp_path, capsys):
    own = logits(lone)
    assert jaxres.load(file).num_classes == 1
    assert_predicts(file, sigmoid(own), "01")
    assert capsys.readouterr().err.count("sigmoid") == 1
    assert_predicts(file, sigmoid(own), ["not ill", "ill"], classes=["ill"])
    write(tmp_path, PIXELS[:1])
    found, said = command(capsys, "predict", file, tmp_path / "0.png", "--task", "regression")
    assert found["predictions"][0]["value"] == pytest.approx(own[0], abs=1e-5) and "sigmoid" not in said
    facts, _ = command(capsys, "inspect", file)
    assert facts["classes"] == ["0", "1"] and "sigmoid" in facts["assumptions"][0]["text"]


def test_two_names_travel_with_it(lone, file, tmp_path, capsys):
    (tmp_path / "names.txt").write_text("well\nill\n")
    for out in (tmp_path / "folder", tmp_path / "a.safetensors", tmp_path / "a.onnx"):
        command(capsys, "convert", file, out, "--classes", tmp_path / "names.txt")
        assert (jaxres.load(out).num_classes, jaxres.load(out).classes) == (1, ["well", "ill"])
    named = jaxres.load(tmp_path / "folder")
    assert_predicts(named, sigmoid(logits(lone)), ["well", "ill"])
    assert gap(logits(jaxres.replace_head(named, ["ill", "other"])), logits(lone)) < 1e-5
    assert gap(logits(jaxres.restore(lone.replace(classes=["ill", "well"]), named)[0]), -logits(lone)) < 1e-5
    (tmp_path / "names.txt").write_text("a\nb\nc\n")
    assert "Give two" in refusal(capsys, "inspect", file, "--classes", tmp_path / "names.txt")


@pytest.mark.parametrize(("names", "positive"), [(None, IS_WARM), (["warm", "cold"], ~IS_WARM)])
def test_two_classes_are_scored_by_the_sigmoid(lone, names, positive):
    shares, scores = sigmoid(logits(lone)), jaxres.evaluate(lone, (PIXELS, TINTS), classes=names)
    assert scores["top1"] == metrics.accuracy_score(positive, shares > 0.5)
    assert scores["loss"] == pytest.approx(metrics.log_loss(positive, shares), rel=1e-5)
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(positive, shares))


def test_numbers_are_scored_as_a_regression(lone, tmp_path):
    ratings = 1 + np.arange(32) % 5
    for rating in set(ratings):
        write(tmp_path / "folders" / str(rating), PIXELS[ratings == rating]).unlink()
    table = write(tmp_path / "table", PIXELS, label=ratings)
    for data in (tmp_path / "folders", table, (PIXELS, ratings), [(PIXELS, ratings)], (PIXELS, WEIGHTS)):
        true = WEIGHTS if isinstance(data, tuple) and data[1] is WEIGHTS else ratings
        assert jaxres.evaluate(lone, data)["mae"] == pytest.approx(
            np.abs(true - logits(lone)).mean(), rel=1e-5
        )


def test_finetune_and_prune_start_from_the_trained_head(lone, tmp_path):
    shares, data = sigmoid(logits(lone)), (PIXELS, TINTS)
    still = {"optimizer": optax.sgd(0.0), "freeze_norms": True, "teacher": lone}
    assert_predicts(jaxres.finetune(lone, data, **QUICK | still).model, shares, ["cold", "warm"])
    pruned = jaxres.prune(lone, data, keep=1, epochs=0, criterion="l1", out=tmp_path, quiet=True)
    assert pruned.classes == ["cold", "warm"]
    assert np.array_equal(
        pruned.variables["params"]["head"]["kernel"][:, 1:], lone.variables["params"]["head"]["kernel"]
    )


class Ending(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        x = layers.Conv(1, 1, bias=True)(x)
        return x if self.kind == "map" else layers.Activation(self.kind)(layers.GlobalPool()(x))


def test_any_network_with_one_output_is_read_so():
    plain = plain_model(classes=1)
    assert_predicts(plain, sigmoid(logits(plain)), "01")
    assert jaxres.evaluate(plain, (PIXELS, TINTS))["top1"] == np.mean((logits(plain) > 0) == IS_WARM)
    variables = Ending("map").init(jax.random.key(0), np.zeros((1, 16, 16, 3), "f4"))
    masks, squashed, other = (
        jaxres.from_module(Ending(kind), variables, size=16) for kind in ("map", "sigmoid", "silu")
    )
    assert_predicts(squashed, logits(squashed), "01")
    assert_predicts(other, sigmoid(logits(other)), "01")
    wanted = np.asarray(masks(masks.preprocess(PIXELS)))[..., 0] > 0
    assert np.array_equal([own["mask"] for own in jaxres.predict(masks, PIXELS)], wanted)


def test_heads_that_say_what_they_are_keep_their_meaning(lone, file):
    assert jaxres.predict(jaxres.replace_head(jaxres.load(file), ["only"]), PIXELS[0])[0]["probability"] == 1
    flagged = jaxres.predict(lone, PIXELS, classes=["well", "ill"], task="multi-label")
    assert {own["label"] for own in flagged} == {"ill"}
    assert gap([own["probability"] for own in flagged], sigmoid(logits(lone))) < 1e-5
    with pytest.raises(jaxres.JaxresError, match="one logit"):
        jaxres.make_step(lone, optax.sgd(0.1))
