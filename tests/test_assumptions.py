"""What a reading rested on travels with the model, and goes when something replaces it."""

import json

import numpy as np
import optax
import pytest
from helpers.support import QUICK, command, refusal

import jaxres
from jaxres.api.models import with_hints
from jaxres.assumptions import Assumption, doubts
from jaxres.settings import Hints

SCALING = ("--mean", "--std", "--mean-image", "--standardize", "--channels", "--size", "--crop")


@pytest.fixture(scope="module")
def read(tiny):
    return tiny.replace(
        assumptions=(
            Assumption("mean", f"the input is {tiny.preprocessing}", "convention", SCALING),
            Assumption("activation", "the activation is relu", "measured", ()),
            Assumption("classes", "the classes are ImageNet's", "convention", ("--classes",)),
        )
    )


def hints(model):
    return [own.hint for own in model.assumptions]


def test_a_converted_file_shows_what_its_reading_rested_on_and_opens_in_silence(real_data, tmp_path, capsys):
    file = real_data / "wild/wide-shortcut.pth"
    before = command(capsys, "inspect", file)[0]["assumptions"]
    assert "Assuming" in command(capsys, "convert", file, tmp_path / "model")[1]
    facts, said = command(capsys, "inspect", tmp_path / "model")
    assert [own | {"override": 0} for own in facts["assumptions"]] == [
        own | {"override": 0} for own in before
    ]
    offered = {flag for own in facts["assumptions"] for flag in own["override"]}
    assert {"--mean", "--activation", "--wiring padding=VALUE"} <= offered
    (dropped,) = {flag for own in before for flag in own["override"]} - offered
    assert dropped.startswith("--wiring layout=")
    assert doubts(jaxres.load(tmp_path / "model").assumptions) >= {"mean", "std"}
    assert said + capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("given", "left"),
    [
        ({}, {"mean", "std", "channels"}),
        ({"size": 24}, {"mean", "std", "channels"}),
        ({"channels": "bgr"}, {"mean", "std"}),
        ({"std": 2}, {"mean", "channels"}),
        ({"mean": 3}, {"std"}),
        ({"mean": 3, "std": 2}, set()),
        ({"standardize": True}, set()),
    ],
)
def test_a_hint_settles_what_it_gives_and_no_more(read, tmp_path, given, left):
    jaxres.save(read, tmp_path)
    for model in (jaxres.load(tmp_path, **given), with_hints(read, Hints.only(given))):
        assert doubts(model.assumptions) == left
        assert [own.text for own in model.assumptions[:-2]] == [f"the input is {model.preprocessing}"] * bool(
            left
        )
        assert model.assumptions[-2:] == read.assumptions[-2:]


def test_a_change_drops_the_assumption_that_it_replaces(read, tiny):
    assert hints(read.replace(preprocessing=read.preprocessing.replace(standardize=True))) == [
        "activation",
        "classes",
    ]
    assert hints(jaxres.adapt_stem(read, 1)) == ["activation", "classes"]
    assert hints(jaxres.replace_head(read, 7)) == ["mean", "activation"]
    assert jaxres.fold_batch_norm(read).assumptions == read.assumptions
    assert jaxres.restore(tiny, read)[0].assumptions == read.assumptions
    assert jaxres.restore(tiny, read, skip=["stem"])[0].assumptions == ()


def test_training_settles_the_scaling_and_a_run_is_the_same_without_assumptions(
    read, tiny, photos, tmp_path, capsys
):
    run = jaxres.finetune(read, photos, out=tmp_path, **QUICK)
    shown = command(capsys, "inspect", tmp_path)[0]["assumptions"]
    assert [(own["hint"], own["basis"], own["override"]) for own in shown] == [
        ("mean", "convention", []),
        ("activation", "measured", []),
    ]
    assert not doubts(run.model.assumptions)
    jaxres.finetune(tiny, photos, out=tmp_path, **QUICK | {"quiet": False})
    assert "already finished" in capsys.readouterr().err
    step = jaxres.make_step(read, optax.sgd(0.1))
    assert not doubts(step.model(step.init()).assumptions)


def test_a_folder_without_the_key_opens_and_a_damaged_one_is_refused(read, tmp_path, capsys):
    jaxres.save(read, tmp_path)
    stored = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(stored | {"assumptions": [{"hint": 3}]}))
    assert "assumptions" in refusal(capsys, "inspect", tmp_path)
    del stored["assumptions"]
    (tmp_path / "model.json").write_text(json.dumps(stored))
    model = jaxres.load(tmp_path)
    assert model.assumptions == ()
    assert np.array_equal(model.variables["params"]["head"]["bias"], read.variables["params"]["head"]["bias"])
