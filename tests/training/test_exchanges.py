"""What the devices exchange in a step, as the lowered program has it."""

import re

import jax
import numpy as np
import optax
import pytest
from helpers.support import assert_close, gap, images

import jaxres
from jaxres import backends
from jaxres.layers.lowering import Lowering, Norm
from jaxres.training import forward, parallel

X, Y = images(8), np.arange(8) % 3


def lowered(model, **options):
    step = jaxres.make_step(model, optax.sgd(0.1), precision="float32", **options)
    return step.lower(step.init(), X, Y)


@pytest.mark.parametrize("custom_gradients", [True, False])
def test_synchronised_batch_norm_takes_one_exchange_for_each_layer_and_pass(tiny, custom_gradients):
    text = lowered(tiny, custom_gradients=custom_gradients).as_text()
    exchanges = re.findall(r"stablehlo\.(all_reduce|all_gather|reduce_scatter)", text)
    assert len(exchanges) == 2 * len(forward.batch_norms(tiny)) + 1  # The last is the gradients'.


@pytest.mark.parametrize("lowering", [Lowering(), backends.lowering(True, True)], ids=["plain", "fastest"])
def test_synchronised_statistics_keep_a_small_spread_beside_a_large_mean(lowering):
    x = (1000 + 0.1 * images(8) + 0.1 * np.arange(8).reshape(8, 1, 1, 1)).astype("f4")
    devices = parallel.Parallel()
    norm = Norm(np.ones(3, "f4"), np.zeros(3, "f4"), 1e-5, axis=devices.axis)
    mean, var = devices.fetch(devices.map(lambda x: lowering.batch_norm(x[0], norm)[1:])(devices.shard(x)))
    assert gap(mean, x.mean((0, 1, 2), "f8")) < 1e-6
    assert gap(var, x.var((0, 1, 2), "f8")) < 1e-2


def test_the_first_gradients_are_exchanged_before_the_backward_pass_has_ended(tiny, monkeypatch):
    def after_a_step():
        step = jaxres.make_step(tiny, optax.sgd(0.1), sync_norms=False, precision="float32")
        return step.model(step(step.init(), X, Y)[0])

    whole = after_a_step()
    monkeypatch.setattr(parallel, "_BUCKET_VALUES", 1000)
    assert_close(after_a_step(), whole)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # Each convolution is then one operation.
    exchanges = []

    def visit(operation):
        if operation.name == "stablehlo.all_reduce":
            exchanges.append(operation)
        for inner in (inner for region in operation.regions for block in region for inner in block):
            visit(inner.operation)

    def convolutions_before(operation):
        reached, rest = set(), [operation]
        while rest:
            for owner in (value.owner for value in rest.pop().operands):
                if hasattr(owner, "operands") and owner.operation not in reached:
                    reached.add(owner.operation)
                    rest.append(owner.operation)
        return sum(own.name == "stablehlo.convolution" for own in reached)

    module = lowered(tiny, sync_norms=False).compiler_ir()
    visit(module.operation)
    counts = [convolutions_before(exchange) for exchange in exchanges]
    # Six convolutions forward. The last layer's kernel gradient needs one more, and the stem's needs six.
    assert (len(counts) > 2, counts[0], counts[-1] >= 12) == (True, 7, True)
