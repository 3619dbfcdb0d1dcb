"""The manual's example of a user's task, as it is printed there."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.support import QUICK, changed, gap, write_classes
from scipy import special

import jaxres

PAGE = (pathlib.Path(__file__).parents[2] / "docs/tasks.md").read_text()
EXAMPLE = re.search(r"```python\n(class Contrastive.*?)\n\n\n", PAGE, re.S)[1]
exec(EXAMPLE, NAMES := {"jaxres": jaxres, "jax": jax, "jnp": jnp, "np": np})
Contrastive = NAMES["Contrastive"]


def test_the_example_is_short():
    assert len(EXAMPLE.splitlines()) < 40


def test_its_loss_compares_the_examples_of_all_devices(tiny):
    task, labels = Contrastive(), np.array([0, 1, 2, 3, 0, 1, 2, 2])  # No pair but one is on the same device.
    model = task.head(tiny, None)
    pixels = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), "u1")

    def by_arithmetic(bias):
        vectors = np.asarray(model(model.preprocess(pixels)), float) + bias
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        logs = special.log_softmax(vectors @ vectors.T / 0.1 - 1e9 * np.eye(8), 1)
        return -logs[(labels[:, None] == labels) & ~np.eye(8, dtype=bool)].mean()

    step = jaxres.make_step(model, optax.sgd(1.0), task=task, freeze="batch_stats")
    state, found = step(step.init(), pixels, labels)
    assert gap(found["loss"], by_arithmetic(0)) < 1e-4
    slopes = [(by_arithmetic(1e-6 * unit) - by_arithmetic(-1e-6 * unit)) / 2e-6 for unit in np.eye(64)]
    assert gap(-step.model(state).variables["params"]["head"]["bias"], slopes) < 1e-3


def test_it_trains_resumes_reports_predicts_and_prunes(tiny, photos, tmp_path):
    def stop(record):
        if record["step"] == 4:
            raise InterruptedError

    options = QUICK | {"task": Contrastive(), "max_steps": 20, "checkpoint_every": 2}
    with pytest.raises(InterruptedError):
        jaxres.finetune(tiny, photos, out=tmp_path, callback=stop, **options)
    run = jaxres.finetune(tiny, photos, out=tmp_path, **options | {"report": True})
    assert not changed(run.model, jaxres.finetune(tiny, photos, **options).model)
    assert run.metrics["recall"] == 1
    assert "<dt>Recall at 1</dt><dd>100.00%</dd>" in pathlib.Path(jaxres.report(tmp_path)).read_text()
    scores = jaxres.evaluate(tmp_path, photos, task=Contrastive(), batch_size=5)
    assert scores["loss"] == pytest.approx(run.metrics["loss"], rel=1e-4)
    (found,) = jaxres.predict(tmp_path, photos / "val/red/0.png")
    assert len(found["output"]) == 64
    assert jaxres.prune(tmp_path, photos, keep=0.5, **options | {"max_steps": 2}).params < run.model.params
    with pytest.raises(jaxres.JaxresError, match="pass that as task="):
        jaxres.evaluate(tmp_path, photos)
    with pytest.raises(jaxres.JaxresError, match=r"differs in loss\."):
        jaxres.finetune(tiny, photos, out=tmp_path, **options | {"task": Contrastive(temperature=0.2)})


def test_it_may_validate_on_other_classes(tiny, photos, tmp_path):
    val = write_classes(tmp_path, {"grey": 3, "red": 3})
    assert jaxres.finetune(tiny, photos, val=val, task=Contrastive(), **QUICK).metrics["count"] == 6


class Unscored(Contrastive):
    def score(self, output, labels):
        return {}


class Reconstructing(Contrastive):
    def loss(self, outputs, batch):
        return {"loss": outputs["logits"].mean() - batch["image"].mean()}


class WithDefaults(Contrastive):
    def __init__(self, **own):
        super().__init__()
        self.own = own

    def defaults(self, model, retraining):
        return self.own


def test_its_defaults_are_part_of_the_run(tiny, photos):
    run = jaxres.finetune(tiny, photos, task=WithDefaults(flip=False), **QUICK)
    with pytest.raises(jaxres.JaxresError, match="differs in task's defaults"):
        jaxres.finetune(tiny, photos, task=WithDefaults(lr=0.1), out=run.out, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": Contrastive}, "an instance of a subclass"),
        ({"task": jaxres.Task()}, "Task has no loss"),
        ({"task": Reconstructing()}, "Return a `loss` from score"),
        ({"task": WithDefaults(flipp=False)}, "Did you mean 'flip'"),
        ({"task": Unscored()}, "does not give recall"),
        ({"task": Contrastive(), "mixup": 0.2}, "--mixup does not work with your own task"),
    ],
)
def test_mistakes_are_named(tiny, photos, options, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        jaxres.finetune(tiny, photos, **QUICK | options)
