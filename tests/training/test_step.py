"""The step, used alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.support import assert_close, changed, flat, gap, images, plain_model, tiny_model

import jaxres

X, Y = images(8), np.arange(8) % 3
SGD = optax.sgd(0.1)


def trained(model, optimizer=SGD, steps=1, x=X, y=Y, **options):
    step = jaxres.make_step(model, optimizer, **{"precision": "float32", **options})
    state = step.init()
    for _ in range(steps):
        state, metrics = step(state, x, y)
    return step.model(state), metrics


def moves(before, after):
    return {
        k: np.asarray(v) - flat(before.variables)[k]
        for k, v in flat(after.variables).items()
        if "params" in k
    }


@pytest.fixture(params=["graph", "plain"])
def case(request, tiny):
    return (
        (tiny, ["stem", "stage1"]) if request.param == "graph" else (plain_model(), ["first", "first_norm"])
    )


def test_the_step_on_two_devices_is_plain_flax_on_the_whole_batch(case):
    model, _ = case

    def loss(params):
        logits, updated = model.module.apply(
            model.variables | {"params": params}, X, train=True, mutable=["batch_stats"]
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean(), updated

    (expected, updated), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(model.variables["params"])
    after, metrics = trained(model)
    assert gap(metrics["loss"], expected) < 1e-5
    assert_close(
        after, {"params": jax.tree.map(lambda p, g: p - 0.1 * g, model.variables["params"], grads), **updated}
    )


def test_frozen_layers_stay_bit_identical_and_all_else_moves(case):
    model, frozen = case
    after, _ = trained(model, optax.adamw(0.01, weight_decay=0.5), 3, freeze=frozen, ema=0.9)
    assert changed(model, after) == set(flat(jaxres.drop(model, frozen)))


def test_frozen_norms_train_on_their_running_statistics(case):
    model, _ = case
    after, metrics = trained(model, freeze_norms=True)
    assert changed(model, after) == {key for key in flat(model.variables) if "norm" not in key}
    assert gap(metrics["loss"], optax.softmax_cross_entropy_with_integer_labels(model(X), Y).mean()) < 1e-5


def test_clipping_counts_only_trained_gradients(tiny):
    after, _ = trained(tiny, optax.sgd(1.0), freeze=["st*"], clip=0.01)
    assert float(optax.tree.norm(moves(tiny, after))) == pytest.approx(0.01, rel=1e-3)


def test_rates_by_path_and_by_depth(case):
    model, _ = case
    parts = (
        ["head", "stage2", "stage1", "stem"]
        if model.graph
        else ["out", "second_norm", "second", "first_norm", "first"]
    )
    plain = moves(model, trained(model)[0])
    scaled = moves(model, trained(model, layer_decay=0.5, lr_scale={"**": 2, "**/bias": 0})[0])
    factors = {key: 0 if key.endswith("bias") else 2 * 0.5 ** parts.index(key.split("/")[1]) for key in plain}
    assert_close(scaled, {key: factors[key] * plain[key] for key in plain}, 1e-6)


def test_accumulation_is_one_large_batch_and_updates_statistics_in_each_pass(tiny):
    assert_close(trained(tiny, freeze="batch_stats", accumulate=2)[0], trained(tiny, freeze="batch_stats")[0])
    twice = trained(tiny, optax.sgd(0.0), x=np.concatenate([X, X]), y=np.concatenate([Y, Y]), accumulate=2)[0]
    assert_close(twice, trained(tiny, optax.sgd(0.0), steps=2)[0])


def test_rematerialisation_changes_nothing_but_computes_twice(case):
    model, _ = case
    assert_close(trained(model, remat=True, steps=2)[0], trained(model, steps=2)[0])
    steps = [jaxres.make_step(model, SGD, remat=remat) for remat in (False, True)]
    once, twice = (step.lower(step.init(), X, Y).as_text().count("stablehlo.rsqrt") for step in steps)
    assert twice > once


def test_the_average_warms_up(tiny):
    constant = optax.stateless(lambda grads, _: jax.tree.map(jnp.ones_like, grads))
    expected = 0
    for step in range(50):
        keep = (1 + step) / (10 + step)
        expected = keep * expected + (1 - keep) * (step + 1)
    assert expected > 40
    assert (
        gap(moves(tiny, trained(tiny, constant, 50, ema=0.9998)[0])["params/head/bias"], [expected] * 4)
        < 1e-4
    )


def test_a_loss_of_your_own_trains_a_backbone_on_any_targets(tiny):
    backbone, targets = jaxres.cut(tiny, "pool"), np.ones((8, 16), "f4")
    first, last = (trained(backbone, steps=n, y=targets, loss=optax.l2_loss)[1]["loss"] for n in (1, 30))
    assert last < first / 2


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_stays_finite_on_near_constant_images_with_a_large_mean(tiny, precision):
    after, metrics = trained(tiny, steps=12, x=200 + 0.01 * X, precision=precision)
    assert np.isfinite(metrics["loss"])
    assert all(
        np.isfinite(leaf).all() and leaf.dtype == np.float32 for leaf in flat(after.variables).values()
    )
    assert "params/head/kernel" in changed(tiny, after)


def test_float16_passes_over_a_step_that_overflows_and_halves_the_scale(tiny):
    step = jaxres.make_step(tiny, SGD, precision="float16", loss=lambda logits, _: 1e3 * logits.sum())
    state, _ = step(step.init(), X, Y)
    assert not changed(step.model(state), tiny)
    assert state.loss_scale.tolist() == [2.0**14] * jax.local_device_count()


def test_the_state_is_donated_replicas_agree_and_the_model_is_untouched():
    model = plain_model(dropout=0.5)
    step = jaxres.make_step(model, SGD, sync_norms=False)
    old = step.init()
    new, _ = step(old, np.uint8(128 + 30 * X), Y)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old.variables))
    assert all((np.asarray(leaf) == np.asarray(leaf)[0]).all() for leaf in jax.tree.leaves(new))
    assert not changed(model, plain_model(dropout=0.5))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_step_lowers_for_accelerators_with_xlas_own_operations(monkeypatch, platform, precision):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    step = jaxres.make_step(
        tiny_model(name="resnet50"), optax.adamw(1e-3), precision=precision, clip=1, ema=0.9
    )
    block = step.block({"image": np.uint8(X), "label": Y})
    # pmap cannot name a platform itself.
    traced = jax.jit(step.program()).trace(*step.arguments(step.init(), block))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "select_and_scatter" in text
    assert "all_reduce" in text
    assert ("HIGHEST" in text, "bf16" in text) == (precision == "float32", precision == "bfloat16")


def test_a_batch_that_cannot_be_split_names_the_fix(tiny):
    with pytest.raises(jaxres.JaxresError, match=f"multiple of {3 * jax.local_device_count()}"):
        trained(tiny, accumulate=3)
