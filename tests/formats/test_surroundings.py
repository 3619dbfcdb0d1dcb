"""Released files among other files, incomplete, and with hints that do not fit."""

import shutil
import subprocess
import sys

import pytest
from helpers.support import command, refusal

import jaxres


@pytest.fixture
def copied(real_data, tmp_path):
    shutil.copytree(real_data / "checkpoints/tf-v2", tmp_path, dirs_exist_ok=True)
    shutil.copy(real_data / "checkpoints/pytorch/resnet20-12fca82f.th", tmp_path / "best.th")
    return tmp_path


def test_of_two_formats_in_a_folder_the_choice_is_named(copied, capsys):
    assert "model.ckpt-27524.index. To take best.th instead" in command(capsys, "inspect", copied)[1]


def test_a_config_of_another_tool_is_no_obstacle(copied, capsys):
    (copied / "config.json").write_text('{"architecture": "resnet20_cifar"}')
    assert command(capsys, "inspect", copied / "best.th")[0]["dialect"] == "cifar"
    (copied / "config.json").write_text("// A comment\n{}")
    assert command(capsys, "inspect", copied / "checkpoint")[0]["dialect"] == "tf-official"
    assert "state_dict.module.linear.bias" in jaxres.read_tensors(copied / "best.th")
    assert "move it" in refusal(capsys, "inspect", copied / "best.th")


def test_inspect_says_that_the_values_are_cut_short_or_missing(copied, capsys):
    assert "lacking" not in command(capsys, "inspect", copied / "checkpoint")[0]
    (shard := next(copied.glob("*.data-*"))).write_bytes(bytes(1000))
    assert "it has 1,000 bytes" in command(capsys, "inspect", copied / "checkpoint")[0]["lacking"]
    shard.unlink()
    assert "which is missing" in command(capsys, "inspect", copied / "checkpoint")[0]["lacking"]


def test_a_mean_alone_leaves_the_deviation_an_assumption(copied, capsys):
    facts, _ = command(capsys, "inspect", copied / "checkpoint", "--mean", 120, 120, 120)
    assert any("58.395" in own["text"] and "--std" in own["override"] for own in facts["assumptions"])


def test_a_wrong_dialect_is_blamed_and_not_the_file(copied, capsys):
    assert "it reads as cifar" in refusal(capsys, "inspect", copied / "best.th", "--dialect", "slim-v1")


def test_reading_a_file_does_not_import_jax(copied):
    code = "import sys, jaxres; print(len(jaxres.read_tensors(sys.argv[1])), 'jax' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, copied / "model.ckpt-27524"], text=True)
    assert printed.split() == ["259", "False"]
