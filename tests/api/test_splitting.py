"""`jaxres split`, its phases, and what can be done with its result."""

import json
import pathlib
import runpy
import shutil

import numpy as np
import pytest
from helpers import networks
from helpers.support import QUICK, changed, command, flat, gap, refusal, tiny_model

import jaxres
from jaxres.api import models
from jaxres.settings import Hints

pytestmark = pytest.mark.xdist_group("splitting")
SHORT = ["--batch-size", 8, "--max-steps", 6, "--groups", "1-2-2"]


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    jaxres.save(
        jaxres.replace_head(tiny, ["red", "green", "blue"]), folder := tmp_path_factory.mktemp("source")
    )
    return folder


@pytest.fixture(scope="module")
def run(source, photos, tmp_path_factory):
    return jaxres.split(
        source, photos, groups="1-2-2", out=tmp_path_factory.mktemp("run"), **QUICK | {"report": True}
    )


def test_one_command_groups_cuts_and_retrains(run, source, photos, capsys):
    result, notices = command(capsys, "split", source, photos, *SHORT, "--out", run.out)
    assert notices.count("already finished") == 2
    assert sorted(name for leaf in result["groups"] for name in leaf) == ["blue", "green", "red"]
    assert list(result["stages"]) == ["before", "grouped", "cut", "after"]
    assert result["params"] == jaxres.load(run.out).params < jaxres.load(source).params
    assert result["loss"] == pytest.approx(jaxres.evaluate(run.out, photos)["loss"], rel=1e-4)
    with open(f"{run.out}/report.html") as page:
        text = page.read()
    assert all(f'alt="The {name}"' in text for name in ("classes", "assignments", "weights"))


def test_few_small_images_are_mimicked_unless_there_is_no_teacher(run, source, photos, tmp_path):
    untaught = jaxres.split(source, photos, groups="2", grouping="random", distill=0, out=tmp_path, **QUICK)
    folders = run.out, f"{run.out}/phases/grouping", untaught.out
    configs = [json.loads(pathlib.Path(folder, "run.json").read_text())["config"] for folder in folders]
    assert [config["mimic"] for config in configs] == [100, 100, 0]


def test_a_command_that_overwrites_keeps_its_finished_phase_until_it_ends(
    run, source, photos, tmp_path, capsys
):
    out = shutil.copytree(run.out, tmp_path / "run")
    (out / "result.json").unlink()
    _, notices = command(capsys, "split", source, photos, *SHORT, "--out", out, "--overwrite", "--no-report")
    assert "phases/grouping is already finished" in notices
    assert "Choose another" in refusal(
        capsys, "split", out / "phases/grouping", photos, *SHORT, "--out", out, "--overwrite"
    )


def test_grouping_logs_its_terms_and_pictures_and_keeps_the_scales(run, source):
    folder = pathlib.Path(run.out) / "phases/grouping"
    logs = [json.loads(line)["train"] for line in (folder / "steps.jsonl").read_text().splitlines()]
    assert (logs[0]["overlap"], logs[0]["uniform"]) == pytest.approx((1, 1), abs=0.01)
    assert logs[-1]["weight_split"] < logs[0]["weight_split"]
    assert b"groups/weights" in next((folder / "tensorboard").iterdir()).read_bytes()
    moved = changed(jaxres.load(folder), jaxres.load(source))
    assert {"params/stage2/block0/norm1/scale", "params/stem/norm/scale"} & moved == {
        "params/stem/norm/scale"
    }


def test_the_cut_alone_takes_the_groups_of_a_grouping_run(run, tmp_path, capsys):
    flags = ["--groups", "1-2-2", "--phase", "cut", "--out", tmp_path / "cut"]
    result, _ = command(capsys, "split", f"{run.out}/phases/grouping", *flags)
    assert (result["groups"], jaxres.load(tmp_path / "cut").graph) == (run.metrics["groups"], run.model.graph)
    flags = ["--groups", "1-1-3", "--phase", "cut", "--out", tmp_path / "other"]
    assert "that it was trained with" in refusal(capsys, "split", f"{run.out}/phases/grouping", *flags)


def test_the_simplex_form_resumes_exactly_and_stays_on_the_simplex(source, photos, tmp_path):
    def interrupt(record):
        if record["step"] == 4:
            raise InterruptedError

    options = QUICK | {
        "groups": (2, 2),
        "form": "simplex",
        "phase": "group",
        "checkpoint_every": 2,
        "tensorboard": False,
    }
    jaxres.split(source, photos, out=tmp_path / "a", **options)
    with pytest.raises(InterruptedError):
        jaxres.split(source, photos, out=tmp_path / "b", callback=interrupt, **options)
    jaxres.split(source, photos, out=tmp_path / "b", **options)
    assert not changed(*(jaxres.read_tensors(tmp_path / name) for name in "ab"))
    for value in models.with_assignments(tmp_path / "a", Hints())[1].values():
        np.testing.assert_allclose(value.sum(0), 1, atol=1e-6)
        assert 0 < value.min() < 0.5


def test_the_cut_takes_the_published_scripts_assignments(tmp_path, capsys):
    rng = np.random.default_rng(0)
    shapes = {"init_conv/kernel": (3, 3, 3, 4), "logits/fc/weights": (8, 4), "logits/fc/biases": (4,)}
    shapes |= {
        f"unit_1_0/{name}/kernel": s
        for name, s in (("conv_1", (3, 3, 4, 8)), ("conv_2", (3, 3, 8, 8)), ("shortcut", (1, 1, 4, 8)))
    }
    for norm, width in (("unit_1_0/bn_1", 4), ("unit_1_0/bn_2", 8), ("unit_last/bn", 8)):
        shapes |= {f"{norm}/{leaf}": (width,) for leaf in ("mu", "sigma", "beta", "gamma")}
    tensors = {name: rng.random(shape, "f4") for name, shape in shapes.items()}
    owners = {
        "q1": [1, 0, 0, 1],
        "p1": [0, 0, 1, 0, 1, 0, 0, 1],
        "p2": [0, 1, 1, 1],
        "r21": [1, 1, 0, 0, 0, 0, 0, 0],
    }
    for name, own in owners.items():
        tensors[f"group/split_{name}/alpha"] = np.eye(2, dtype="f4")[:, own]
        tensors[f"group/split_{name}/alpha/Momentum"] = np.zeros((2, len(own)), "f4")
    np.savez(tmp_path / "wrn.npz", **tensors)
    result, _ = command(
        capsys, "split", tmp_path / "wrn.npz", "--groups", "1-2-2", "--epochs", 0, "--out", tmp_path / "out"
    )
    assert result["groups"] == [["1", "2"], ["0", "3"]]
    kernel = flat(jaxres.load(tmp_path / "out").variables)["params/stage1/block0/conv1/split2/kernel"]
    np.testing.assert_array_equal(kernel, tensors["unit_1_0/conv_1/kernel"][:, :, 1:, :2])


def test_a_tree_from_a_file_gives_widths_in_proportion(source, tmp_path, capsys):
    (tmp_path / "tree.json").write_text('{"warm": ["Red"], "cold": ["green", "blue"]}', "utf-8-sig")
    result, _ = command(
        capsys, "split", source, "--tree", tmp_path / "tree.json", "--phase", "cut", "--out", tmp_path / "out"
    )
    found = flat(jaxres.load(tmp_path / "out").variables)
    assert result["groups"] == [["red"], ["green", "blue"]]
    assert [found[f"params/head/split{number}/kernel"].shape for number in (1, 2)] == [(5, 1), (11, 2)]


def test_a_split_model_prunes_takes_a_new_head_and_exports(run, tmp_path, oracle):
    model, x = run.model, networks.batch(run.model)
    assert 0.45 <= jaxres.prune(model, macs=0.5).macs / model.macs <= 0.5
    assert flat(jaxres.replace_head(model, 7).variables)["params/head/kernel"].shape == (16, 7)
    jaxres.export(model, tmp_path / "a.onnx")
    np.save(tmp_path / "a.in.npy", x.transpose(0, 3, 1, 2))
    oracle("onnx_runtime.py", tmp_path)
    assert gap(np.load(tmp_path / "a.out.npy"), model(x)) < 1e-5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "such as --groups 1-2-2"),
        (["--groups", "2-1-2"], "do not fall"),
        (["--groups", "1-1-1"], "end in 2 or more"),
        (["--groups", "one"], "such as 1-2-2"),
        (["--groups", "1-1-4"], "3 parts at most"),
        (["--groups", "2", "--grouping", "random", "--form", "simplex"], "Pass --grouping learned"),
        (["--groups", "2", "--freeze", "head/bias"], "rule for the split model"),
        (["--groups", "2", "--epochs", "0"], "Pass --group-epochs"),
        (["--tree", "absent.json"], "Cannot read absent.json"),
    ],
)
def test_mistakes(source, photos, tmp_path, capsys, flags, message):
    assert message in refusal(capsys, "split", source, photos, "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "leaves"), [("wrn", 2), ("22k", 4)])
def test_a_published_recipe_runs_for_a_few_steps(name, leaves, tmp_path):
    script = runpy.run_path(pathlib.Path(__file__).parents[2] / "experiments/splitnet_published.py")
    for phase in script["RECIPES"][name][1:]:
        phase |= QUICK | {"max_steps": 2} | ({"train_size": 16} if "train_size" in phase else {})
    classes = ["blue", "green", "red", "yellow"]
    images = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
    source = jaxres.replace_head(tiny_model(depths=(1,) * 4, widths=(8,) * 4), classes)
    script["main"](name, (images, classes * 10), tmp_path, source)
    assert len(json.loads((tmp_path / "cut/surgery.json").read_text())["surgery"]["groups"]) == leaves
    assert jaxres.load(tmp_path / "split").params < source.params
