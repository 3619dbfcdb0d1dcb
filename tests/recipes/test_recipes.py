"""Optimisers, schedules and losses against PyTorch's, and the options of a run from scratch."""

import json
import pathlib

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import support
from helpers.support import QUICK, changed, command, gap, tiny_model
from PIL import Image

import jaxres
from jaxres.recipes.config import read_config
from jaxres.recipes.recipe import Recipe
from jaxres.tasks.classification import Classification
from jaxres.tasks.distillation import Distillation, Mimicry
from jaxres.tasks.multi_label import MultiLabel
from jaxres.training import optimizers

pytestmark = pytest.mark.xdist_group("recipes")
RECIPES = {
    "sgd": {"optimizer": "sgd", "decay": "l2", "schedule": "step", "milestones": (2, 5)},
    "nesterov": {"optimizer": "sgd", "decay": "l2", "momentum": 0.8, "nesterov": True},
    "adam": {"optimizer": "adam", "decay": "l2", "schedule": "poly"},
    "adamw": {"optimizer": "adamw", "decay": "decoupled", "schedule": "constant", "warmup_epochs": 2},
}
NAMED = sorted((pathlib.Path(__file__).parents[2] / "experiments").glob("*.yaml"))


@pytest.fixture
def train(photos, tmp_path):
    def train(data=photos, out="run", model=None, **options):
        return jaxres.train(data, model or tiny_model(num_classes=3), out=tmp_path / out, **QUICK | options)

    return train


@pytest.mark.parametrize("name", RECIPES)
def test_twelve_updates_agree_with_pytorch(torch_recipes, tiny, name):
    params = {"head": {"kernel": jnp.array(torch_recipes["start"])}}
    model, recipe = (
        tiny.replace(variables={"params": params}),
        Recipe(lr=0.1, weight_decay=0.05, steps=12, steps_per_epoch=2, **RECIPES[name]),
    )
    optimizer = optimizers.build(model, recipe, optimizers.schedule(recipe), {"params/head/kernel": 0})
    state = optimizer.init(params)
    for gradient in torch_recipes["gradients"]:
        updates, state = optimizer.update({"head": {"kernel": gradient}}, state, params)
        params = optax.apply_updates(params, updates)
    assert gap(params["head"]["kernel"], torch_recipes[name]) < 1e-5


@pytest.mark.parametrize(("name", "own"), [("nadam", {}), ("lion", {"b1": 0.5, "weight_decay": 0})])
def test_any_of_optaxs_optimisers_goes_by_name(name, own):
    ours = optimizers.direction(
        Recipe(optimizer=name, **{"momentum": 0.5, "momentum_is_beta": True} if own else {})
    )
    found = []
    for optimizer in (ours, getattr(optax, name)(1.0, **own)):
        params = jnp.ones(2)
        _, state = optimizer.update(jnp.array([9.0, 1]), optimizer.init(params), params)
        found.append(optimizer.update(jnp.array([-0.05, 3]), state, params)[0])
    np.testing.assert_allclose(found[0], -found[1])


def test_losses_agree_with_pytorch(torch_recipes, tiny):
    given, labels = torch_recipes, torch_recipes["labels"]
    for name, task, more in (
        ("smoothed", Classification(smoothing=0.1), {}),
        ("weighted", Classification(weights=given["weights"]), {}),
        ("mixed", Classification(smoothing=0.1), {"partner": labels[::-1], "share": given["share"]}),
        (
            "distilled",
            Distillation(Classification(), tiny, (), 0.7, 3),
            {"teacher": given["teacher"]},
        ),
        ("multi", MultiLabel(weights=given["weights"]), {"label": given["flags"].astype("f4")}),
    ):
        loss = task.loss({"logits": jnp.array(given["logits"])}, {"label": labels} | more)["loss"]
        assert gap(loss, given[name]) < 1e-5, name


def test_the_command_trains_from_scratch_and_records_what_it_resolved(photos, tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("model: resnet20\nsize: 16\nmilestones: [1, 2]\nlr: 9\nbatch-size: 6\n")
    flags = ("--config", tmp_path / "a.yaml", "--lr", 0.02, "--epochs", 3, "--log-every", 6, "--no-report")
    result, printed = command(capsys, "train", photos, "--out", tmp_path / "run", "--warmup", 0, *flags)
    assert (result["steps"], result["count"]) == (18, 12)
    logs = map(json.loads, (tmp_path / "run/steps.jsonl").read_text().splitlines())
    assert {log["step"]: log["lr"] for log in logs} == pytest.approx({6: 0.02, 12: 0.002, 18: 0.0002})
    about = json.loads((tmp_path / "run/run.json").read_text())
    resolved = {"optimizer": "sgd", "lr": 0.02, "weight_decay": 1e-4, "pad": 2, "schedule": "step"}
    assert about["config"].items() >= resolved.items()
    assert about["devices"] == ["cpu", "cpu"]
    for text in ("--optimizer sgd", f"optax {optax.__version__}", "on 2 x cpu", "Step 12, epoch 2.00"):
        assert text in printed


def test_patience_ends_a_run_that_no_longer_improves(train):
    run = train(lr=0, freeze=["batch_stats"], max_steps=50, validate_every=2, patience=3, val_batches=1)
    assert (run.metrics["steps"], run.metrics["best_step"]) == (8, 2)
    assert ([record["val"]["count"] for record in run.history], run.metrics["count"]) == ([8] * 4, 12)


def test_a_student_follows_its_teacher_whose_classes_match_by_name(train, photos, tmp_path):
    wrong = train(out="teacher", max_steps=40).model.replace(classes=["green", "red", "blue"])
    jaxres.save(wrong, tmp_path / "wrong")
    train(teacher=tmp_path / "wrong", distill=1, max_steps=40, validate_every=40)
    taught, teachers = (jaxres.predict(model, photos / "val") for model in (tmp_path / "run", wrong))
    assert [found["label"] for found in taught] == [found["label"] for found in teachers]
    assert jaxres.evaluate(tmp_path / "run", photos)["top1"] == 0


def test_the_mimic_loss_is_the_share_of_the_teachers_mean_square():
    loss, wanted = Mimicry(10, "", "").loss, jnp.array([3.0, 4]).reshape(1, 1, 1, 2)
    assert loss(jnp.array([4.0, 2]).reshape(wanted.shape), wanted) == pytest.approx(10 * (1 + 4) / (9 + 16))
    assert loss(jnp.ones((1, 2, 2, 1)), jnp.full((1, 4, 4, 1), 2.0)) == pytest.approx(10 / 4)
    assert loss(0 * wanted, 0 * wanted) == 0


@pytest.mark.parametrize("remat", [False, True])
def test_a_student_comes_to_compute_the_last_stage_that_it_mimics(train, photos, remat):
    teacher = jaxres.replace_head(tiny_model(seed=1), ["blue", "green", "red"])
    run = train(teacher=teacher, distill=0, mimic=100, max_steps=60, validate_every=60, lr=0.03, remat=remat)
    batch = teacher.preprocess([np.asarray(Image.open(path)) for path in photos.glob("val/*/*")])
    models = teacher, tiny_model(num_classes=3), run.model
    wanted, before, after = (model.features(batch, "stage2")["stage2"] for model in models)
    assert np.mean((after - wanted) ** 2) < np.mean((before - wanted) ** 2) / 4


def test_mimicry_needs_a_teacher_of_the_same_width(train):
    with pytest.raises(jaxres.JaxresError, match="--mimic has no effect without a teacher"):
        train(mimic=1)
    with pytest.raises(jaxres.JaxresError, match="the teacher's has 24 and the student's 16"):
        train(teacher=tiny_model(widths=(8, 24), num_classes=3), mimic=1)


def test_a_run_with_every_augmentation_and_another_optimiser_resumes_exactly(train):
    def stop(record):
        if record["step"] == 4:
            raise KeyboardInterrupt

    options = {"jitter": 0.4, "lighting": 0.1, "randaugment": 9, "erase": 0.3, "mixup": 0.2, "cutmix": 1}
    options |= {"optimizer": "LAMB", "lr": 0.01, "class_weights": {"red": 2}, "balance": True}
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint_every=2, callback=stop, **options)
    resumed, whole = train(**options), train(out="whole", **options)
    assert not changed(resumed.model, whole.model)
    assert resumed.history == whole.history


def test_multi_label_data_trains_scores_and_predicts(train, tmp_path):
    flags = np.array([[i & 1, i >> 1 & 1, i >> 2 & 1] for i in range(64)])
    pixels = (
        60 + 120 * flags[:, None, None] + np.random.default_rng(0).normal(0, 9, (64, 16, 16, 3))
    ).astype("u1")
    run = train((pixels, flags), max_steps=60, lr=0.05, report=True)
    assert (run.metrics["map"], run.metrics["f1"]) == (1, 1)
    found = jaxres.predict(tmp_path / "run", pixels[:8])
    assert [sorted(int(one["label"]) for one in row["labels"]) for row in found] == [
        np.flatnonzero(row).tolist() for row in flags[:8]
    ]
    assert "Mean average precision" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adamm"}, "Did you mean 'adam"),
        ({"optimizer": "lion"}, "Pass --lr"),
        ({"schedule": "step"}, "--milestones 30 60"),
        ({"schedule": "cosine", "milestones": [3]}, "--schedule step"),
        ({"optimizer": optax.sgd(0.1), "lr": 0.1}, "your own optimizer"),
        ({"temperature": 3}, "--teacher"),
        ({"class_weights": {"rde": 2}}, "Did you mean 'red'"),
        ({"teacher": "four classes"}, "teacher's 4 classes"),
        ({"skip": ["head"]}, "use finetune"),
        ({"mixup": 0.2, "batch_size": 2, "loss": lambda x, y: x.mean()}, "one value for each image"),
    ],
)
def test_options_that_cannot_work_are_refused(train, tiny, options, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        train(**options | ({"teacher": tiny} if "teacher" in options else {}))


@pytest.mark.parametrize("path", NAMED, ids=lambda path: path.stem)
def test_a_named_recipe_is_valid_and_headed_by_its_command(path, tiny):
    keywords = read_config(path)
    assert jaxres.architectures.catalog.knows(keywords.pop("model"))
    recipe = support.recipe(tiny, facts={"scratch": True}, **keywords)
    assert (recipe.optimizer, recipe.schedule) == ("sgd", "step")
    assert f"--config experiments/{path.name}" in path.read_text().partition("\n\n")[0]


@pytest.mark.parametrize(("validated", "kept"), [(100, 5), (400, 3), (5000, 2)])
def test_a_default_run_keeps_the_last_validations_that_it_can_afford(tiny, validated, kept):
    epochs, facts = [32, 64, 96, 128, 160], {"validated": validated}
    assert support.recipe(tiny, 1024, facts).validations == epochs[-kept:]
    assert support.recipe(tiny, 1024, facts, epochs=5).validations == epochs


@pytest.mark.parametrize(
    ("images", "devices", "options", "batch_size"),
    [
        (50_000, 8, {}, 256),
        (1_030, 8, {}, 128),
        (1_030, 8, {"epochs": 5}, 32),
        (200, 8, {}, 32),
        (10**6, 64, {}, 512),
        (50_000, 8, {"batch_size": 64}, 64),
    ],
)
def test_the_default_batch_grows_with_the_devices_while_enough_steps_are_left(
    tiny, images, devices, options, batch_size
):
    one, many = (support.recipe(tiny, images, {"devices": count}, **options) for count in (1, devices))
    assert many.batch_size == batch_size
    assert many.steps + many.steps_per_epoch > 160  # Runs are of whole epochs.
    assert many.lr == pytest.approx(one.lr * (batch_size / one.batch_size) ** 0.5, rel=0.05)


def test_the_default_batch_holds_whole_pairs_if_images_are_mixed(tiny):
    plain, mixed = (support.recipe(tiny, 100, {"devices": 3}, cutmix=alpha).batch_size for alpha in (0, 1))
    assert (plain, mixed) == (33, 36)
