"""The programs of a run: how many there are, when they are compiled, and what validation runs."""

import shutil
import threading

import jax
import pytest
from helpers.support import QUICK

import jaxres
from jaxres.runs.feeding import Feed
from jaxres.training.evaluation import Evaluation
from jaxres.training.parallel import Parallel


@pytest.fixture
def compiled():
    """The name of each program that is compiled or taken from the disk, with that of its thread."""
    found = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            found.append((fun_name, threading.current_thread().name.split("_")[0]))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield found
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture
def with_test(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    shutil.copytree(data / "val", data / "test")
    return data


def test_a_run_compiles_its_step_and_its_scoring_in_threads_and_a_finished_one_nothing(
    base, with_test, tmp_path, compiled
):
    jax.clear_caches()
    run = jaxres.finetune(base, with_test, out=tmp_path / "run", **QUICK)
    assert [thread for _, thread in compiled] == ["jaxres-compiler"] * 2, compiled
    assert run.metrics["test"]["loss"] == run.metrics["loss"]
    assert 0 <= run.metrics["data_wait"] <= 1
    jaxres.finetune(base, with_test, out=tmp_path / "run", **QUICK)
    with pytest.raises(jaxres.JaxresError, match="another run"):
        jaxres.finetune(base, with_test, out=tmp_path / "run", **QUICK | {"max_steps": 7})
    assert len(compiled) == 2


def test_a_broken_image_changes_the_recipe_that_was_guessed(base, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    for name in "abcd":
        (data / f"train/red/{name}.png").write_bytes(name.encode() * 99)
    options = QUICK | {"max_steps": None, "epochs": 1, "batch_size": 4}
    run, expected = (jaxres.finetune(base, own, **options) for own in (data, photos))
    assert (run.metrics["steps"], run.history) == (36 // 4, expected.history)


def test_the_callers_own_settings_of_jax_hold(base, photos, compiled):
    with jax.numpy_rank_promotion("allow"):
        jaxres.finetune(base, photos, **QUICK)
    assert {thread for _, thread in compiled} == {"MainThread"}


def test_validation_is_in_the_training_precision_and_the_final_score_in_float32(base, photos, monkeypatch):
    score, precisions = Evaluation._score, []
    monkeypatch.setattr(
        Evaluation, "_score", lambda self, *more: precisions.append(self.precision) or score(self, *more)
    )
    run = jaxres.finetune(base, photos, precision="bfloat16", **QUICK)
    assert precisions == ["bfloat16"] * 2 + ["float32"] * 2
    scores = jaxres.evaluate(run.out, photos / "val", batch_size=8)
    assert (run.metrics["loss"], run.metrics["top1"]) == (scores["loss"], scores["top1"])


@pytest.mark.parametrize(("room", "passes"), [(10**6, 1), (4 * 16 * 16 * 3 + 99, 3)], ids=["all", "half"])
def test_validation_batches_stay_on_the_devices_if_all_fit(base, photos, monkeypatch, room, passes):
    shard, scored, reserved = Parallel.shard, [], []
    monkeypatch.setattr(Feed, "place", lambda _, needed, *more: reserved.append(needed) or room)
    monkeypatch.setattr(Parallel, "shard", lambda self, batch: scored.append(batch) or shard(self, batch))
    run = jaxres.finetune(base, photos, validate_every=2, **QUICK)
    assert (len(run.history), len(scored)) == (3, 2 * passes)
    assert reserved[0] > 3 * 4 * run.model.params  # The weights, and Adam's two moments.


def test_the_steps_of_one_call_give_no_speed(base, photos, capsys):
    jaxres.finetune(base, photos, **QUICK | {"quiet": False})
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "step 6/6" in line)
    assert "images/s" not in line
