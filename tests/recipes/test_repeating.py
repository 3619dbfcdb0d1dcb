"""The printed recipe and the stored command repeat a run, and a config file is read as it was meant."""

import json
import re
import shlex

import jax
import numpy as np
import pytest
from helpers import support
from helpers.support import QUICK, changed, command, flat, tiny_model
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxres
from jaxres.cli import flags
from jaxres.recipes import resolve, text
from jaxres.recipes.config import read_config
from jaxres.recipes.options import RunOptions
from jaxres.settings import Splitting
from jaxres.tasks.choosing import TASKS

NAMES = st.text("-=>[]{}\"' ,.aA1é\\$", min_size=1, max_size=4) | st.sampled_from(
    ["-a", "--", "--lr", "a->b", "[]", '["a"]', "none", "balanced", "no", "010", "null", "1e-3", "1:30"]
)
NUMBERS = st.sampled_from([-1e-5, -0.5, 0.0, 1e-7, 3e20]) | st.floats(-1e3, 1e3)
RATES = st.sampled_from([1e-5, 1e-3, 0.1 + 0.2])
KEYWORDS = st.fixed_dictionaries(
    {},
    optional={
        "classes": st.lists(NAMES, min_size=1, max_size=3),
        "mean": st.lists(NUMBERS, min_size=1, max_size=3),
        "class_weights": st.dictionaries(NAMES, RATES, max_size=2) | st.just("balanced"),
        "rename": st.dictionaries(NAMES, NAMES, max_size=2),
        "task": st.dictionaries(NAMES, st.just("regression"), min_size=1, max_size=2),
        **dict.fromkeys(("label_column", "freeze"), st.lists(NAMES, max_size=2)),
        **dict.fromkeys(("prefix", "path_column"), NAMES.filter(lambda name: name != "--")),
        **dict.fromkeys(("flip", "strict", "multi_label", "nesterov"), st.booleans()),
        "size": st.sampled_from([32, [32, 48]]),
        "epochs": st.integers(1, 99),
        "lr": RATES,
    },
)
CHOICES = st.fixed_dictionaries(
    {},
    optional={
        **{"lr": RATES, "optimizer": st.sampled_from(["sgd", "adam", "lion"]), "momentum": st.just(0.9)},
        **{"epochs": st.just(3), "max_steps": st.just(200), "accumulate": st.just(2)},
        **{"milestones": st.just([1]), "warmup_epochs": st.just(1), "pad": st.sampled_from([0, 4])},
        **{"min_area": st.sampled_from([0.5, 1]), "small_first": st.sampled_from([0, 0.5])},
        **{
            "class_weights": st.just("none"),
            "freeze": st.sampled_from([[], ["stem"]]),
            "flip": st.booleans(),
        },
    },
)


def parsed(line, name="finetune"):
    return flags.parse(name, shlex.split(line))


@pytest.fixture(scope="module")
def trained():
    model = jaxres.create("resnet18", 4, widths=(8, 8, 8, 8), stem=(8,))
    statistics = jax.tree.map(lambda leaf: np.linspace(1, 2, len(leaf)), model.variables["batch_stats"])
    return model.replace(variables=model.variables | {"batch_stats": statistics})


@pytest.mark.parametrize(
    ("options", "head"), [({}, 5e-3), ({"optimizer": "sgd"}, 10 * 0.025 * 32 / 256)], ids=["adamw", "sgd"]
)
def test_the_rate_changes_nothing_else_in_the_recipe(trained, options, head):
    usual = dict(support.recipe(trained, **options))
    assert bool(usual["lr_scale"]) == (not options)
    for lr in (1e-5, 1e-3, 0.1):
        found = dict(support.recipe(trained, lr=lr, **options))
        assert found["lr"] * found["new_head_factor"] == pytest.approx(max(head, lr))
        assert {name for name in usual if found[name] != usual[name]} == {"lr", "new_head_factor"}


def test_adams_first_step_moves_the_backbone_by_the_given_rate_and_a_new_head_by_its_own(tiny, photos):
    options = QUICK | {"max_steps": 1, "weight_decay": 0, "lr": 1e-4}
    after, before = flat(jaxres.finetune(tiny, photos, **options).model.variables), flat(tiny.variables)
    key = "params/stem/conv/kernel"
    assert np.abs(after[key] - before[key]).max() == pytest.approx(1e-4, rel=1e-2)
    assert np.abs(after["params/head/bias"]).max() == pytest.approx(5e-3, rel=1e-2)


@given(CHOICES, st.sampled_from(sorted(TASKS)), st.booleans(), st.booleans(), st.sampled_from([32, 256]))
def test_the_printed_flags_come_to_the_same_recipe(trained, chosen, kind, scratch, on_cpu, side):
    task = TASKS[kind]()
    facts = resolve.Facts(1000, 100, side, kind == "regression", on_cpu=on_cpu, scratch=scratch)
    options = RunOptions.only(chosen)
    try:
        recipe = resolve.resolve(options, trained, facts, task)
    except jaxres.JaxresError:
        assume(False)
    pasted = parsed(f"DATA {text.recipe_flags(recipe, options, task.unsupported)}")
    assert dict(resolve.resolve(RunOptions.of(pasted), trained, facts, task)) == dict(recipe)


@given(KEYWORDS)
def test_the_stored_command_gives_its_options_back(keywords):
    options = RunOptions.only(keywords)
    line = text.as_command("finetune", ["-photos"], {"from": "-a b", "out": "run"} | options.given)
    found = parsed(line.removeprefix("jaxres finetune"))
    assert (found["data"], found["source"]) == ("./-photos", "-a b")
    assert dict(RunOptions.of(found)) == dict(options)


def test_the_commands_of_splitting_and_of_training_by_numbers_give_theirs_back():
    keywords = {"groups": [1, 2, 2], "tree": [["-a", "b"], [2]], "gammas": np.ones(3), "weighted": "no"}
    found = parsed(text.as_command("split", ["a"], keywords | {"out": "b"}).partition("split")[2], "split")
    assert dict(Splitting.of(found)) == dict(Splitting.of(keywords))
    assert parsed(f"DATA {text.as_flags({'classes': 10})}", "train")["classes"] == 10


def test_the_stored_command_and_the_printed_recipe_repeat_a_run(tmp_path, capsys):
    data = support.write_classes(tmp_path / "data", {"-a": 10, "red": 10, "blue": 10})
    jaxres.save(tiny_model(), tmp_path / "base")
    keywords = {"classes": ["-x", "y z", "red", "7"], "mean": (-1e-5, 0, 1), "class_weights": {"-a": 2}}
    run = jaxres.finetune(
        tmp_path / "base", data, out=tmp_path / "run", callback=len, **keywords | QUICK | {"quiet": False}
    )
    recipe = shlex.split(re.search("Recipe: (.*)", capsys.readouterr().err)[1])
    stored = shlex.split(json.loads((tmp_path / "run/run.json").read_text())["command"])[1:]
    assert "already finished" in command(capsys, *stored)[1]
    assert "already finished" in command(capsys, *stored, *recipe)[1]
    command(capsys, *stored, *recipe, "--out", tmp_path / "again")
    assert not changed(jaxres.load(tmp_path / "again"), run.model)


@given(keywords=KEYWORDS, data=st.data())
def test_a_config_file_is_read_as_it_was_meant_however_it_is_saved(tmp_path_factory, keywords, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    def key(name):
        return pick(str, str.upper, str.title)(pick("", "--") + name.replace("_", pick("_", "-", " ")))

    def typed(value):
        if isinstance(value, bool):
            return pick("true", "Yes", "on") if value else pick("false", "no", "OFF")
        if isinstance(value, list):
            return f"[{', '.join(map(typed, value))}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{typed(a)}: {typed(b)}" for a, b in value.items()) + "}"
        if isinstance(value, str):
            return value if re.fullmatch(r"\w[\w-]*", value) and value != "null" else json.dumps(value)
        return pick(f"{value}", f"{value:03}") if isinstance(value, int) else repr(value)

    if pick("json", "yaml") == "json":
        written = json.dumps(
            {key(name): value for name, value in keywords.items()}, indent=pick("\t", 2, None)
        )
    else:
        written = "".join(
            f"{key(name)}: {typed(value)}{pick('', '  # why')}\n" for name, value in keywords.items()
        )
    path = tmp_path_factory.getbasetemp() / "config"
    path.write_bytes(written.replace("\n", pick("\n", "\r\n")).encode(pick("utf-8", "utf-8-sig", "utf-16")))
    assert dict(RunOptions.only(read_config(path))) == dict(RunOptions.only(keywords))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (
            "epochs: 010\nseed: 08\nlr: 1e-3\nno-flip: yes",
            {"epochs": 10, "seed": 8, "lr": 1e-3, "flip": False},
        ),
        ("label_column: 2\npath_column: no\nlr:\nval: ~", {"label_column": ("2",), "path_column": "no"}),
        ('{\n\t"label_column": 2,\n\t"lr": null\n}', {"label_column": ("2",)}),
        ("classes: [no, 007, 1.10, null, 12:30]", {"classes": ["no", "007", "1.10", "null", "12:30"]}),
        ("class_weights: {no: 2, 01: 3}\nclasses: 10", {"class_weights": {"no": 2, "01": 3}, "classes": 10}),
    ],
)
def test_yaml_guesses_no_type(tmp_path, written, meant):
    (tmp_path / "a").write_text(written)
    assert RunOptions.only(read_config(tmp_path / "a")).given == meant


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("epochs: 1\nepochs: 2", "sets epochs twice"),
        ('{"epochs": 1, "epochs": 2}', "sets epochs twice"),
        ("lr_scale:\n  head: 1\n  head: 2", "sets head twice"),
        ("flip: true\nno-flip: true", "twice, in two spellings"),
        ("epochs: 1:30", "--epochs cannot be"),
        ("epochs: yes", "--epochs cannot be"),
        ("lr: 0,001", "--lr cannot be"),
        ("epochs = 3", "lines such as"),
    ],
)
def test_a_config_that_could_mean_two_things_is_refused(tmp_path, written, message):
    (tmp_path / "a").write_text(written)
    with pytest.raises(jaxres.JaxresError, match=message):
        RunOptions.only(read_config(tmp_path / "a"))
