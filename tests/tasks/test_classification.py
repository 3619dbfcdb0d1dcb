"""The scores of classes against scikit-learn's, and choosing the best model by one."""

import numpy as np
import optax
import pytest
from helpers.support import QUICK, gap, tiny_model
from scipy import special
from sklearn import metrics

import jaxres
from jaxres.training import evaluation

RNG = np.random.default_rng(0)
PIXELS = (
    RNG.integers(0, 256, (30, 1, 1, 3), "u1").repeat(16, 1).repeat(16, 2)[RNG.integers(0, 30, 60)]
)  # With ties.


def centred(count):
    """A model that predicts every class for some image, and its logits."""
    model = tiny_model(num_classes=count)
    model.variables["params"]["head"]["bias"] -= model(model.preprocess(PIXELS)).mean(0)
    return model, np.asarray(model(model.preprocess(PIXELS)), float)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize(
    ("count", "shares"), [(2, [0.9, 0.1]), (4, [0.6, 0.2, 0.1, 0.1]), (4, [0.5, 0, 0.3, 0.2])]
)
def test_the_balanced_scores_are_scikit_learns(count, shares):
    (model, logits), labels = centred(count), np.random.default_rng(1).choice(count, 60, p=shares)
    found, probabilities = jaxres.evaluate(model, (PIXELS, labels), batch_size=60), special.softmax(logits, 1)
    areas = [
        metrics.roc_auc_score(labels == own, probabilities[:, own].round(6)) for own in np.unique(labels)
    ]
    assert found["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, logits.argmax(1))
    )
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(labels, logits.argmax(1), average="macro"))
    assert found["auc"] == pytest.approx(np.mean(areas), abs=1e-6)


def test_multi_label_scores_and_loss_are_scikit_learns():
    (model, logits), flags = centred(3), np.random.default_rng(1).integers(0, 2, (60, 3))
    found = jaxres.evaluate(model, (PIXELS, flags), batch_size=60)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(flags, logits.round(5)), abs=1e-6)
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(flags, logits > 0, average="macro"))
    step = jaxres.make_step(model, optax.sgd(0), task="multi-label", freeze="batch_stats")
    expected = sum(metrics.log_loss(flags[:, own], special.expit(logits[:, own])) for own in range(3))
    assert gap(step(step.init(), PIXELS, flags)[1]["loss"], expected) < 1e-5


def test_there_is_no_auc_of_one_class_or_of_more_logits_than_fit(tiny, monkeypatch):
    assert jaxres.evaluate(tiny, (PIXELS, np.zeros(60, int)))["auc"] is None
    monkeypatch.setattr(evaluation, "_MOST_OPTIONAL_VALUES", 100)
    assert jaxres.evaluate(tiny, (PIXELS, np.arange(60) % 2))["auc"] is None


def test_the_metric_chooses_the_best_model(tiny):
    options, bests = QUICK | {"max_steps": 16, "validate_every": 1, "lr": 0.05}, set()
    train, val = ((PIXELS[half], np.arange(30) % 3) for half in (slice(30), slice(30, None)))
    for metric, sign in (("AUC", 1), ("balanced-accuracy", 1), ("loss", -1)):
        run, name = (
            jaxres.finetune(tiny, train, val=val, metric=metric, **options),
            metric.lower().replace("-", "_"),
        )
        assert sign * run.metrics[name] == max(sign * record["val"][name] for record in run.history)
        bests.add(run.metrics["best_step"])
    assert len(bests) > 1
