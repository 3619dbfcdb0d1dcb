"""A stored run stays itself when jaxres, JAX or the machine changes, and resumes with its own recipe."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.support import QUICK, changed, plain_model, tiny_model

import jaxres
from jaxres import layers
from jaxres.graph.graph import Graph, Node
from jaxres.pruning import criteria
from jaxres.recipes import defaults, resolve
from jaxres.runs import fingerprints, identity


@pytest.fixture
def finetune(tiny, photos, tmp_path):
    def finetune(source=tiny, out="run", **options):
        return jaxres.finetune(source, photos, out=tmp_path / out, **QUICK | options)

    return finetune


def stopped(start, **options):
    def stop(record):
        if record["step"] == 4:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        start(checkpoint_every=2, callback=stop, **options)


def test_the_identity_lists_what_the_user_chose_and_the_recipe_all_else(finetune, tmp_path):
    finetune(lr=0.01, workers=1)
    about = json.loads((tmp_path / "run/run.json").read_text())
    assert about["identity"]["options"] == {"batch_size": 8, "max_steps": 6, "lr": 0.01}
    assert about["recipe"].items() >= {"optimizer": "adamw", "warmup": 0.2, "steps": 6, "lr": 0.01}.items()


def test_new_defaults_do_not_reach_a_run_that_has_begun(finetune, monkeypatch, capsys):
    whole = finetune(out="whole")
    stopped(finetune)
    monkeypatch.setattr(defaults, "FINETUNE", defaults.FINETUNE | {"optimizer": "sgd", "warmup": 0.5})
    monkeypatch.setattr(defaults, "MIN_AREA_OF_SMALL_IMAGES", 0.1)
    assert not changed(finetune(quiet=False).model, whole.model)
    assert "--optimizer adamw" in capsys.readouterr().err
    assert changed(finetune(out="new").model, whole.model)


def test_a_run_begun_on_a_cpu_keeps_its_small_crops_on_an_accelerator(finetune, monkeypatch, capsys):
    monkeypatch.setattr(defaults, "STEPS_TO_SPARE", range(2, 1000))
    monkeypatch.setattr(resolve, "_smaller_size", lambda model: (12, 12))
    whole = finetune(out="whole")
    stopped(finetune)
    phases = resolve._phases
    monkeypatch.setattr(resolve, "_phases", lambda *arguments: phases(*arguments[:-1], False))
    assert not changed(finetune(overwrite=True, quiet=False).model, whole.model)
    assert "--small-first 0.6" in capsys.readouterr().err
    assert changed(finetune(out="new").model, whole.model)


def test_an_option_or_an_input_that_the_stored_run_does_not_know_changes_nothing(finetune, tmp_path):
    stopped(finetune)
    about = json.loads((tmp_path / "run/run.json").read_text())
    del about["recipe"]["cutmix"], about["identity"]["inputs"]["teacher"]
    del about["identity"]["inputs"]["preprocessing"]["squash"]
    (tmp_path / "run/run.json").write_text(json.dumps(about))
    assert not changed(finetune().model, finetune(out="whole").model)


def test_other_words_for_the_same_recipe_are_the_same_run(finetune):
    first = finetune()
    assert finetune(seed=0, optimizer="AdamW", warmup=0.2).metrics == first.metrics
    with pytest.raises(jaxres.JaxresError, match=r"differs in --warmup \(was 0.2, now 0.3\)\."):
        finetune(warmup=0.3)


def test_a_new_layer_field_changes_no_digest_until_it_is_used():
    class Dense(layers.Dense):
        gain: float = 1.0

    def digest(layer):
        return identity.of_graph(Graph({"image": (3,)}, (Node("a", layer, ("image",)),), {"logits": "a"}, {}))

    assert digest(layers.Dense(2)) == digest(Dense(2)) != digest(Dense(2, gain=2.0))


def test_functions_are_known_by_what_they_compute_and_not_by_their_programs(finetune):
    def by_hand(logits, labels):
        return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]

    model, entropy = plain_model(dropout=0.1), optax.softmax_cross_entropy_with_integer_labels
    first = finetune(model, optimizer=optax.sgd(0.1), loss=entropy)
    again = finetune(model, optimizer=optax.chain(optax.scale(0.5), optax.scale(-0.2)), loss=by_hand)
    assert again.metrics == first.metrics
    with pytest.raises(jaxres.JaxresError, match=r"differs in network\."):
        finetune(plain_model(dropout=0.2), optimizer=optax.sgd(0.1), loss=entropy)


def test_optimisers_that_differ_anywhere_in_the_run_are_told_apart():
    optimizers = [
        optax.adamw(1e-3, weight_decay=1e-4),
        optax.adamw(1e-3, weight_decay=2e-4),
        optax.adamw(1e-3, b1=0.8, weight_decay=1e-4),
        optax.adamw(optax.piecewise_constant_schedule(1e-3, {900: 0.1}), weight_decay=1e-4),
        optax.adamw(optax.piecewise_constant_schedule(1e-3, {901: 0.1}), weight_decay=1e-4),
        *(optax.chain(optax.clip_by_global_norm(norm), optax.adam(1e-3)) for norm in (1, 5)),
        optax.chain(optax.stateless(lambda grads, _: {"w": grads["w"] * np.arange(9)}), optax.sgd(0.1)),
        optax.sgd(0.1),
        optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1)),
    ]
    params = {"w": np.linspace(-1, 1, 9, dtype="f4")}
    found = [fingerprints.of_optimizer(optimizer, params, 1000) for optimizer in optimizers]
    same = [[identity._agree("optimizer function", a, b) for a in found] for b in found]
    assert same == np.eye(len(found), dtype=bool).tolist()


def test_a_pruning_run_resumes_with_its_own_cut_where_this_machine_would_cut_otherwise(
    photos, tmp_path, monkeypatch
):
    def prune(out="run", **options):
        whole = tiny_model(num_classes=3)
        return jaxres.prune(whole, photos, out=tmp_path / out, macs=0.5, criterion="l1", **QUICK | options)

    whole = prune("whole")
    stopped(prune)
    scores = criteria.l1
    monkeypatch.setattr(
        criteria, "l1", lambda *arguments: scores(*arguments) * np.geomspace(1e3, 1, arguments[1].count)
    )
    assert not changed(prune(), whole)
    assert prune("new").graph != whole.graph


def test_a_loss_that_differs_in_one_class_and_another_task_are_other_runs(tiny, tmp_path):
    def finetune(heavy, **options):
        def loss(logits, labels):
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels) * jnp.where(
                labels == heavy, 2, 1
            )

        data = np.zeros((100, 16, 16, 3), "u1"), [f"c{index % 50:02}" for index in range(100)]
        return jaxres.finetune(tiny, data, out=tmp_path, loss=loss if heavy else None, **QUICK | options)

    finetune(3)
    with pytest.raises(jaxres.JaxresError, match=r"differs in loss\."):
        finetune(4)
    finetune(None, overwrite=True)
    with pytest.raises(jaxres.JaxresError, match="differs in task"):
        finetune(None, multi_label=True)
