"""A network that float16 cannot hold, on a device for which `auto` means float16."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from helpers.support import QUICK, changed, flat, images

import jaxres
from jaxres.layers.lowering import Lowering
from jaxres.surgery import trees
from jaxres.training.evaluation import Evaluation

NOTICE = "overflows float16, so it trains in float32"


@pytest.fixture(autouse=True)
def on_a_t4(monkeypatch):
    monkeypatch.setattr(Lowering, "resolve_precision", lambda _, own: "float16" if own == "auto" else own)


def scaled(model, start, end, factor):
    key = next(key for key in flat(model.variables) if key.startswith(start) and key.endswith(end))
    return model.replace(variables=trees.update(model.variables, {key: flat(model.variables)[key] * factor}))


@pytest.fixture(scope="module")
def loud(tiny):
    """Its first convolution's output is far above 65,504, which the batch norm after it undoes."""
    return scaled(tiny, "params/stem", "kernel", 1e6)


@pytest.fixture
def finetune(photos, tmp_path):
    return lambda model, out, **more: jaxres.finetune(model, photos, out=tmp_path / out, **QUICK | more)


def test_auto_gives_the_run_of_float32_and_float16_names_the_fix(finetune, loud, capsys):
    run, expected = finetune(loud, "auto", quiet=False), finetune(loud, "wide", precision="float32")
    assert NOTICE in capsys.readouterr().err
    assert run.history == expected.history
    assert not changed(run.model, expected.model)
    with pytest.raises(jaxres.JaxresError, match=r"step 1 is nan.*--precision float32"):
        finetune(loud, "narrow", precision="float16")


def test_a_late_overflow_keeps_the_checkpoints_and_a_resume_stays_in_float32(finetune, tiny, capsys):
    def loss(logits, labels):
        """Its gradients overflow at any scale, so the scale falls from 2^15 to 1 in 15 steps."""
        return 1e8 * optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    def stop(record):
        if record["step"] == 20:
            raise KeyboardInterrupt

    options = {"loss": loss, "max_steps": 20, "checkpoint_every": 6, "quiet": False}
    with pytest.raises(KeyboardInterrupt):
        finetune(tiny, "run", callback=stop, **options)
    assert "from step 12 of" in capsys.readouterr().err.partition(NOTICE)[2]
    run = finetune(tiny, "run", **options)
    said = capsys.readouterr().err
    assert (said.count("Resuming"), "from step 18 of" in said, NOTICE in said) == (1, True, True)
    assert run.metrics["steps"] == 20


def test_a_step_of_your_own_makes_its_first_update_again_in_float32(loud):
    steps = [jaxres.make_step(loud, optax.sgd(0.1), precision=own) for own in ("auto", "float32")]
    auto, wide = (step(step.init(), images(8), np.arange(8) % 4)[0] for step in steps)
    assert not changed(auto, wide)
    assert auto.step[0] == 1


def test_auto_scores_in_float32(loud, photos):
    model = jaxres.replace_head(loud, ["blue", "green", "red"])
    auto, wide = (
        jaxres.evaluate(model, photos / "val", precision=own)["loss"] for own in ("auto", "float32")
    )
    assert auto == wide


def test_a_module_of_your_own_is_validated_on_float32_as_it_is_trained(finetune):
    class Strict(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            kernel = self.param("kernel", nn.initializers.lecun_normal(), (1, 1, 3, 3))
            return jax.lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            ).mean((1, 2))

    model = jaxres.from_module(Strict(), Strict().init(jax.random.key(0), images(1)), size=16)
    run = finetune(model, "run")
    assert run.history[-1]["val"]["loss"] == run.metrics["loss"]


def test_a_validation_that_overflows_is_made_again_in_float32(finetune, tiny, monkeypatch):
    """After one step the moving average has a tenth of a wild running mean, and at the end none of it."""
    score, precisions = Evaluation._score, []
    monkeypatch.setattr(
        Evaluation, "_score", lambda self, *more: precisions.append(self.precision) or score(self, *more)
    )
    lagging = scaled(tiny, "batch_stats/stem", "mean", -1e7)
    run = finetune(lagging, "run", precision="float16", ema=0.9, max_steps=20, validate_every=1)
    assert precisions[:5] == ["float16"] * 2 + ["float32"] * 2 + ["float16"]
    assert precisions[-6:] == ["float16"] * 4 + ["float32"] * 2
    assert np.isfinite(run.history[0]["val"]["loss"])
