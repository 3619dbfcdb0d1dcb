"""Intervals, against published values and against how often they hold the truth."""

import numpy as np
import pytest
from scipy import stats

from jaxres.model import Head
from jaxres.tasks import uncertainty
from jaxres.tasks.classification import Classification
from jaxres.tasks.regression import Regression

CLASSES = Classification(count=3)


def classified(rng, count, shares=(0.7, 0.2, 0.1)):
    label = rng.choice(3, count, p=shares)
    logits = rng.normal(size=(count, 3)) + 1.5 * np.eye(3)[label]
    own = logits[np.arange(count), label]
    loss, rank = np.logaddexp.reduce(logits, 1) - own, (logits > own[:, None]).sum(1)
    return {"label": label, "logits": logits, "predicted": logits.argmax(1), "loss": loss, "rank": rank}


def measured(rng, count):
    label = rng.normal(size=(count, 1))
    return {"label": label, "output": label + rng.normal(0, 0.5, (count, 1))}


def intervals(task, rows, units=None):
    units = np.arange(len(rows["label"])) if units is None else units
    return uncertainty.intervals(task, rows, task.summarize(rows), units)


@pytest.mark.parametrize("count", [2, 30, 500])
def test_top1_has_wilsons_interval(count):
    rows = classified(np.random.default_rng(0), count)
    for key, hits in (("top1", int(np.sum(rows["rank"] == 0))), ("top5", count)):
        expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
        assert intervals(CLASSES, rows)[key] == pytest.approx(list(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("task", "draw", "repeats"),
    [(CLASSES, classified, 1), (CLASSES, classified, 4), (Regression(Head("regression", 1)), measured, 1)],
)
def test_an_interval_holds_the_truth_about_19_times_in_20_also_with_copies(task, draw, repeats):
    rng = np.random.default_rng(0)
    truth, held = task.summarize(draw(rng, 200_000)), []
    for _ in range(150):
        rows = {name: values.repeat(repeats, 0) for name, values in draw(rng, 150).items()}
        found = intervals(task, rows, np.arange(150).repeat(repeats))
        assert found.keys() == truth.keys()
        held.append([low <= truth[key] <= high for key, (low, high) in found.items() if key != "top5"])
    assert np.mean(held, 0).min() >= 0.89
    assert np.mean(held) <= 0.98


def test_a_large_set_gets_the_same_intervals_from_a_sample_of_its_logits(monkeypatch):
    rows = classified(np.random.default_rng(0), 20_000)
    whole = intervals(CLASSES, rows)
    monkeypatch.setattr(uncertainty, "_MOST_VALUES", 1)
    sampled = intervals(CLASSES, rows)
    assert np.ptp(sampled.pop("auc")) == pytest.approx(np.ptp(whole.pop("auc")), rel=0.45)
    assert sampled == whole
