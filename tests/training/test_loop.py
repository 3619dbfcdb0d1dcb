"""The loop, used alone: blocks of steps, late metrics, waits for data and a full device."""

import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.support import assert_close, changed, images

import jaxres
from jaxres import backends
from jaxres.recipes.options import RunOptions
from jaxres.reporting import hooks as reporting
from jaxres.training import blocks, optimizers, waiting
from jaxres.training.loop import Hook, Loop, Phase, train
from jaxres.training.parallel import Block

STEPS, ROOM = 7, 4
X, Y = images(8 * 8), np.arange(8 * 8) % 3


@pytest.fixture(scope="module")
def step(tiny):
    return jaxres.make_step(tiny, optax.adam(0.01), precision="float32")


class Cutting(Hook):
    def __init__(self, *stops):
        self.stops, self.calls, self.losses = stops, [], {}

    def next_stop(self, loop):
        return min((stop for stop in self.stops if stop > loop.steps_done), default=loop.last_step)

    def before_step(self, loop, batch):
        self.calls.append(loop.steps_done)
        assert np.array_equal(batch["image"], X[8 * loop.steps_done :][:8])

    def on_metrics(self, loop, step, metrics):
        self.losses[step] = metrics["loss"]


def in_blocks(step, *hooks, state=None, end=STEPS):
    def batches(phase, steps):
        for first in steps[::ROOM]:
            rows = np.arange(8 * first, 8 * (first + ROOM)) % len(X)
            arrays = step.parallel.shard_steps({"image": X[rows], "label": Y[rows]}, ROOM)
            yield Block(step.parallel.place(arrays), min(ROOM, steps.stop - first))

    return train(state or step.init(), step, batches, [Phase(end)], hooks)


def test_however_the_calls_are_cut_the_bits_are_the_same(step):
    whole, cut = Cutting(), Cutting(1, 3, 6)
    expected = in_blocks(step, whole)
    assert not changed(in_blocks(step, cut), expected)
    assert (whole.calls, cut.calls) == ([0, 4], [0, 1, 3, 4, 6])
    assert cut.losses == whole.losses
    assert list(whole.losses) == list(range(1, STEPS + 1))
    assert not changed(in_blocks(step, state=in_blocks(step, end=2)), expected)


def test_a_block_makes_the_steps_that_single_batches_make(tiny):
    step, single = jaxres.make_step(tiny, optax.sgd(0.01), precision="float32"), Cutting()

    def batches(phase, steps):
        return ({"image": X[8 * n :][:8], "label": Y[8 * n :][:8]} for n in steps)

    expected = train(step.init(), step, batches, [Phase(STEPS)], [single])
    assert_close(in_blocks(step).variables, expected.variables)
    assert single.calls == list(range(STEPS))
    assert "stablehlo.while" not in step.lower(step.init(), X[:8], Y[:8]).as_text()


def test_a_hook_that_names_no_stop_sees_every_step(step):
    seen = []

    class Watching(Hook):
        def after_step(self, loop):
            seen.append(loop.steps_done)

    in_blocks(step, Watching())
    assert seen == list(range(STEPS + 1))


def test_only_short_steps_go_several_to_a_call(tiny, monkeypatch):
    small, large = jaxres.create("resnet20"), jaxres.create("resnet18")
    assert blocks.steps_per_call([small], 32, (32, 32)) == 1
    assert blocks.steps_per_call([tiny], 8, (16, 16)) > 1
    assert blocks.steps_per_call([tiny, small], 8, (16, 16)) == 1  # With a teacher.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert blocks.steps_per_call([small], 128, (32, 32)) > 1
    assert blocks.steps_per_call([large], 128, (224, 224)) == 1
    free = jaxres.cut(tiny, "stem")
    assert blocks.steps_per_call([free], 64 * jax.device_count(), (128, 128)) * 64 * 128 * 128 * 3 <= 2**24


class Running:
    """An array whose call has not ended. As with a real one, reading it waits until it has."""

    def __init__(self):
        self.ended = threading.Event()

    def is_ready(self):
        return self.ended.is_set()

    def copy_to_host_async(self):
        pass

    def block_until_ready(self):
        self.ended.wait()

    def __array__(self, dtype=None, copy=None):
        self.ended.set()
        return np.zeros((1, 1, 2))


def test_the_host_runs_ahead_of_an_accelerator_by_a_few_calls(step, monkeypatch):
    monkeypatch.setattr(backends, "wait_on_cpu", lambda _: None)
    hook, calls = Cutting(), [Running() for _ in range(4)]
    loop = Loop(step.init(), step, 9, [hook])
    for values in calls[:3]:
        loop.sent(1, blocks.Figures(values, ("loss", "stop")))
    assert [values.is_ready() for values in calls] == [True, False, False, False]
    for values in calls[1:3]:
        values.ended.set()
    loop.sent(1, blocks.Figures(calls[3], ("loss", "stop")))
    assert (list(hook.losses), calls[3].is_ready()) == ([1, 2, 3], False)


def test_a_wait_for_data_counts_only_once_the_devices_are_idle(monkeypatch):
    clock, meter = [0], waiting.Waiting()
    monkeypatch.setattr(waiting, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    meter.busy_until = last = Running()

    def source():
        clock[0] += 100
        yield "while they work"
        clock[0] += 20
        last.ended.set()
        meter._watcher.submit(int).result()
        clock[0] += 3
        yield "after they have ended"
        clock[0] += 4
        yield "while they are idle"

    items = source()
    assert [meter.next(items) and meter.seconds for _ in range(3)] == [0, 3, 7]


def test_a_snapshot_outlives_the_donated_state(step):
    state = step.init()
    expected, taken = step.parallel.fetch(state), step.parallel.snapshot(state)
    in_blocks(step, state=state)
    assert not changed(taken.result(), expected)


@pytest.mark.parametrize("name", ["adamw", "adagrad", "adafactor", "of the weights"])
def test_an_optimisers_first_state_is_optaxs(name):
    params = {"kernel": np.ones((3, 2), "f4"), "bias": np.ones(2, "f4")}
    if name == "of the weights":
        optimizer = optax.GradientTransformation(lambda own: jax.tree.map(jnp.sin, own), None)
    else:
        optimizer = getattr(optax, name)(0.1)
    assert not changed(optimizers.first_state(optimizer, params), optimizer.init(params))


def greedy(logits, labels):
    """Needs more memory than any machine can address."""
    side = jnp.arange(2.0**16) * jax.lax.stop_gradient(logits[0, 0])
    return logits.sum() * jnp.sort(side[:, None, None] + side[None, :, None] * side[None, None, :])[1, 2, 3]


def test_a_full_device_names_the_fix(tiny):
    step = jaxres.make_step(tiny, optax.sgd(0.1), loss=greedy, freeze=["st*"])
    message = "ran out of memory.*--remat.*--batch-size.*--accumulate"
    with pytest.raises(jaxres.JaxresError, match=message):
        train(step.init(), step, lambda *_: [{"image": X[:8], "label": Y[:8]}], [Phase(1)])
    with pytest.raises(jaxres.JaxresError, match=message):  # It may show only in the next call.
        state, _ = step(step.init(), X[:8], Y[:8])
        step(state, X[:8], Y[:8])


def test_every_host_ends_its_calls_where_a_profile_begins_and_ends(step):
    seen = Cutting()
    in_blocks(step, seen, *reporting.of_other_hosts(RunOptions.only({"profile": [2, 3]})))
    assert seen.calls == [0, 1, 3, 4]
