"""`jaxres prune`, and what can be done with its result."""

import json

import numpy as np
import pytest
from helpers import networks
from helpers.processes import Child
from helpers.support import changed, command, flat, gap, refusal

import jaxres
from jaxres.cli.main import main

SHORT = ["--batch-size", 8, "--max-steps", 4]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    jaxres.save(jaxres.replace_head(networks.network("weightless"), ["red", "green", "blue"]), folder)
    return folder


def test_a_pruned_model_opens_in_a_new_process_prunes_again_and_exports(source, tmp_path, capsys, oracle):
    result, _ = command(capsys, "prune", source, "--keep", 0.5, "--out", tmp_path / "a")
    small = jaxres.prune(source, keep=0.5)
    assert (result["params"], result["macs"]) == (small.params, small.macs)
    assert min(result["stages"][stage]["latency_ms"] for stage in ("before", "after")) > 0
    assert result["widths"]["stage2/block1/conv2"] == [32, 16]
    assert jaxres.read_image(tmp_path / "a/widths.png").shape[1] > 500

    Child(["prune", tmp_path / "a", "--keep", 0.5, "--out", tmp_path / "b"], tmp_path / "log").wait()
    assert not changed(jaxres.load(tmp_path / "b"), jaxres.prune(small, keep=0.5))
    jaxres.export(tmp_path / "a", tmp_path / "a.onnx")
    np.save(tmp_path / "a.in.npy", networks.batch(small).transpose(0, 3, 1, 2))
    oracle("onnx_runtime.py", tmp_path)
    assert gap(np.load(tmp_path / "a.out.npy"), small(networks.batch(small))) < 1e-5


def test_recovery_in_rounds_reports_what_evaluate_does_and_is_not_repeated(source, photos, tmp_path, capsys):
    arguments = ["prune", source, "--macs", 0.25, "--data", photos, "--rounds", 2, *SHORT, "--out", tmp_path]
    result, _ = command(capsys, *arguments)
    whole, first = jaxres.load(source), jaxres.load(tmp_path / "phases/round1")
    assert 0.45 <= first.macs / whole.macs <= 0.5
    assert 0.225 <= result["macs"] / whole.macs <= 0.25
    for model, found in ((whole, result["stages"]["before"]), (tmp_path, result)):
        assert found["loss"] == pytest.approx(jaxres.evaluate(model, photos)["loss"], rel=1e-4)
    assert json.loads((tmp_path / "run.json").read_text())["recipe"]["teacher"]
    assert 'id="surgery"' in (tmp_path / "report.html").read_text()
    assert command(capsys, *arguments)[1].count("already finished") == 2
    assert main(list(map(str, arguments))) == 0
    assert "waited for data" in capsys.readouterr().out
    assert "--macs (was 0.25, now 0.3)" in refusal(capsys, *arguments, "--macs", 0.3)


def test_no_epochs_only_mends(source, photos, tmp_path, capsys):
    result, _ = command(
        capsys, "prune", source, "--keep", 0.5, "--data", photos, "--epochs", 0, "--out", tmp_path
    )
    assert result["loss"] == pytest.approx(jaxres.evaluate(tmp_path, photos)["loss"], rel=1e-4)
    assert not (tmp_path / "run.json").exists()
    command(capsys, "prune", source, "--keep", 0.25, "--out", tmp_path, "--overwrite")
    assert "already holds a model" in refusal(capsys, "prune", source, "--keep", 0.5, "--out", tmp_path)


def test_zeroed_channels_stay_zero_in_retraining(source, photos):
    soft = jaxres.prune(source, photos, keep=0.5, soft=True, batch_size=8, max_steps=4, report=False)
    kernel = np.asarray(flat(soft.variables)["params/stage2/block1/conv1/kernel"])
    assert (kernel.shape, kernel.any((0, 1, 2)).sum(), kernel.any((0, 1, 3)).sum()) == (
        (3, 3, 32, 32),
        16,
        16,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "exactly one of --keep"),
        (["--keep", 0.5, "--macs", 0.5], "exactly one of --keep"),
        (["--keep", 50], "--keep cannot be"),
        (["--keep", 0.5, "--criterion", "fisher"], "Pass --data"),
        (["--keep", 0.5, "--epochs", 3], "Pass --data"),
        (["--keep", 0.5, "--rounds", 2], "Pass --data"),
        (["--keep", 0.5, "--leave", "stag1"], "Did you mean 'stage1'"),
        (["--macs", 0.5, "--leave", "**"], "narrow --leave"),
    ],
)
def test_mistakes(source, tmp_path, capsys, flags, message):
    assert message in refusal(capsys, "prune", source, "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_the_source_is_never_replaced(source, capsys):
    assert "Choose another" in refusal(capsys, "prune", source, "--keep", 0.5, "--out", source, "--overwrite")
