"""Networks that PyTorch made and ran, under names that no dialect knows or with wiring that no name shows."""

import ast
import re
import shutil

import flax.serialization
import numpy as np
import pytest
import safetensors.numpy
from helpers.support import command, flat

import jaxres
from jaxres.formats.evidence import search
from jaxres.surgery import trees

QUICK, SLOW = 6, 60
UNSEEN = {"depths": (1, 2), "widths": (16, 32), "shortcut": "conv"}


@pytest.fixture(scope="module")
def written(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("home-made")
    oracle("torch_home_made.py", folder, QUICK)
    return folder


def assert_same(model, path):
    expected = np.load(path.with_suffix(".npz"))
    np.testing.assert_allclose(model(expected["x"]), expected["y"], atol=1e-4)


def bases(capsys, path, *flags):
    return {own["hint"]: own["basis"] for own in command(capsys, "inspect", path, *flags)[0]["assumptions"]}


@pytest.mark.parametrize("seed", range(QUICK))
def test_a_random_resnet_under_scrambled_names_gives_its_logits(written, seed):
    assert_same(jaxres.load(written / f"{seed}.pth"), written / f"{seed}.pth")


@pytest.mark.slow
def test_many_random_resnets_give_their_logits_or_are_refused(oracle, tmp_path):
    oracle("torch_home_made.py", tmp_path, SLOW)
    refused = 0
    for path in (tmp_path / f"{seed}.pth" for seed in range(SLOW)):
        try:
            model = jaxres.load(path)
        except jaxres.JaxresError:
            refused += 1
        else:
            assert_same(model, path)
    print(f"{refused} of {SLOW} are refused.")
    assert refused <= 0.15 * SLOW


@pytest.mark.parametrize(
    "name", ["children", "fastai", "mlp_head", "leaky", "mish", "hard_swish", "whole", "openmmlab"]
)
def test_a_changed_resnet_gives_its_logits_with_its_head(written, name):
    assert_same(jaxres.load(written / f"{name}.pth"), written / f"{name}.pth")


@pytest.mark.parametrize("name", ["blur", "average"])
def test_anti_aliasing_is_timms(written, name):
    assert_same(jaxres.load(written / f"{name}.pth", wiring={"shrink": name}), written / f"{name}.pth")


@pytest.mark.parametrize("form", ["sorted", "flax", "haiku", "numbered"])
def test_other_frameworks_ways_of_storing_the_same_tensors(written, tmp_path, form):
    tensors = {k: v for k, v in jaxres.read_tensors(written / "children.pth").items() if v.ndim}
    path, last = (
        tmp_path / "weights",
        {k: v.transpose(2, 3, 1, 0) if v.ndim == 4 else v.T for k, v in tensors.items()},
    )
    if form == "sorted":
        safetensors.numpy.save_file(tensors, path)
    elif form == "flax":
        path.write_bytes(flax.serialization.msgpack_serialize(trees.nest(dict(map(as_flax, last.items())))))
    else:
        named = dict(map(as_haiku, last.items())) if form == "haiku" else {}
        with path.open("wb") as file:
            np.savez(file, *(() if named else last.values()), **named)
    wiring = {"epsilon": 1e-5} if form == "numbered" else None  # A list is taken for Keras's.
    assert_same(jaxres.load(path, wiring=wiring), written / "children.pth")


def as_flax(item):
    (*layer, leaf), value = item[0].split("."), item[1]
    leaf = {"weight": "kernel" if value.ndim > 1 else "scale"}.get(leaf, leaf.removeprefix("running_"))
    return "/".join(
        ["batch_stats" if leaf in ("mean", "var") else "params", *(f"m_{p}" for p in layer), leaf]
    ), value


def as_haiku(item):
    (tree, *layer, leaf), value = as_flax(item)[0].split("/"), item[1]
    names = {
        "kernel": "w",
        "scale": "scale",
        "bias": "offset",
        "mean": "~/mean_ema/average",
        "var": "~/var_ema/average",
    }
    is_norm = value.shape not in ((5,), (32, 5)) and value.ndim == 1
    name = "/~/".join(["net", *layer]) + "/" + ("b" if (leaf, is_norm) == ("bias", False) else names[leaf])
    return f"{'params' if tree == 'params' else 'state'}/{name}", value.reshape(
        1, 1, 1, -1
    ) if is_norm else value


def test_each_assumption_has_its_basis(written, capsys):
    assert bases(capsys, written / "leaky.pth")["activation"] == "measured"
    assert "activation" not in bases(capsys, written / "leaky.pth", "--activation", "silu")
    assert (
        bases(capsys, written / "whole.pth").items()
        >= {"activation": "stated", "output_stride": "stated"}.items()
    )
    assert bases(capsys, written / "openmmlab.pth")["mean"] == "stated"
    assert bases(capsys, written / "mlp_head.pth")["head_activation"] == "convention"
    assert bases(capsys, written / "blur.pth")["activation"] == "convention"


def test_what_openmmlab_states_is_used(written):
    model = jaxres.load(written / "openmmlab.pth")
    assert (model.preprocessing.mean, model.preprocessing.std, model.classes) == (
        (1, 2, 3),
        (4, 5, 6),
        list("abcde"),
    )


def test_a_hint_changes_its_own_choice_and_no_other(written):
    model = jaxres.load(written / "leaky.pth", activation="relu")
    assert model.graph == jaxres.load(written / "usual.pth").graph
    assert model.preprocessing == jaxres.load(written / "leaky.pth").preprocessing


def test_a_wiring_that_fits_nothing_is_refused_at_its_layer_unless_the_user_insists(written):
    with pytest.raises(jaxres.JaxresError, match=r"from layer1\.0\.bn1 on.*--dialect timm"):
        jaxres.load(written / "unknown.pth")
    assert jaxres.load(written / "unknown.pth", dialect="timm").num_classes == 5
    with pytest.raises(jaxres.JaxresError, match="it has a SELU"):
        jaxres.load(written / "whole_selu.pth")


def test_a_reading_is_kept_by_content_and_stored_with_the_model(written, tmp_path, monkeypatch, capsys):
    model = jaxres.load(written / "leaky.pth")
    jaxres.save(model, tmp_path / "model")
    monkeypatch.setattr(search._Search, "run", lambda _: pytest.fail("It is measured again."))
    assert jaxres.load(shutil.copy(written / "leaky.pth", tmp_path / "copy")).graph == model.graph
    assert bases(capsys, tmp_path / "model")["activation"] == "measured"


def test_restore_matches_a_file_by_its_structure(written):
    model, report = jaxres.restore(jaxres.create("resnet20", 5, **UNSEEN), written / "children.pth")
    assert report.counts["loaded"] == len(flat(model.variables))
    assert_same(model, written / "children.pth")


def test_restores_advice_is_whole_and_a_wrong_rule_is_an_error(written):
    target, path = jaxres.create("resnet20", 5, **UNSEEN), written / "children.pth"
    with pytest.raises(jaxres.JaxresError) as raised:
        jaxres.restore(target, jaxres.select(path, "**"))
    rules = ast.literal_eval(re.search(r"rename=(\{.*\}) \(", str(raised.value))[1])
    assert_same(jaxres.restore(target, path, rename=rules)[0], path)

    rules["1"], rules["3/0/bn1"] = rules["3/0/bn1"], rules["1"]
    with pytest.raises(jaxres.JaxresError, match=r"from stem/norm on.*strict=False"):
        jaxres.restore(target, path, rename=rules)
    assert not jaxres.restore(target, path, rename=rules, strict=False)[1]["missing"]


def test_restore_refuses_a_target_that_is_wired_otherwise(written):
    target = jaxres.create("resnet20", 5, activation="elu", **UNSEEN)
    with pytest.raises(jaxres.JaxresError, match="The source's network differs in kind"):
        jaxres.restore(target, written / "children.pth")


def test_restore_does_not_guess_among_layers_of_one_shape():
    target = {name: {"kernel": np.zeros((2, 2))} for name in ("first", "second")}
    with pytest.raises(jaxres.JaxresError) as raised:
        jaxres.restore(target, {name: {"kernel": np.ones((2, 2))} for name in ("top", "bottom")})
    assert "rename=" not in str(raised.value)
