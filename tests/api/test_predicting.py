"""Predictions and features, written to files."""

import csv
import shutil

import numpy as np
import pytest
from helpers.support import command, refusal

import jaxres

NAMES = ["=cmd|' /C calc'!A0", 'a, "b"', "猫", "-1"]


def test_csv_top_k_and_features_hold_what_the_model_computes(tiny, photos, tmp_path, capsys):
    jaxres.save(tiny.replace(classes=NAMES), tmp_path / "model")
    written = ("--csv", tmp_path / "a.csv", "--features", tmp_path / "a.npy")
    arguments = ("predict", tmp_path / "model", photos / "val", "--top-k", 4, "--batch-size", 5, *written)
    result, _ = command(capsys, *arguments)
    with open(tmp_path / "a.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["image"] for row in rows] == [found["image"] for found in result["predictions"]]

    batch = tiny.preprocess([jaxres.read_image(row["image"]) for row in rows])
    logits, places = np.asarray(tiny(batch), float), ("", "_2", "_3", "_4")
    shown = np.array(["'" + NAMES[0], *NAMES[1:]])
    assert [[row[f"label{n}"] for n in places] for row in rows] == shown[np.argsort(-logits)].tolist()
    expected = -np.sort(-np.exp(logits) / np.exp(logits).sum(1, keepdims=True))
    np.testing.assert_allclose(
        [[float(row[f"probability{n}"]) for n in places] for row in rows], expected, 1e-4
    )
    head = tiny.variables["params"]["head"]
    np.testing.assert_allclose(
        np.load(tmp_path / "a.npy") @ head["kernel"] + np.asarray(head["bias"])[None], logits, atol=1e-5
    )

    before = (tmp_path / "a.csv").read_bytes()
    assert "--overwrite" in refusal(capsys, *arguments)
    assert (tmp_path / "a.csv").read_bytes() == before


def test_a_backbone_gives_features_of_any_layer(tiny, photos, tmp_path):
    found = jaxres.predict(
        jaxres.cut(tiny, "stage2"), photos / "val", features=tmp_path / "a.npy", layer="stage1"
    )
    batch = tiny.preprocess([jaxres.read_image(row["image"]) for row in found])
    expected = tiny.features(batch, ["stage1"])["stage1"].mean((1, 2))
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("table", "features", "message"),
    [
        ("new", "new", "same file"),
        ("new", "./new", "same file"),
        ("here/new", "new", "same file"),
        ("old", "hard", "same file"),
        ("new", "new/inner.npy", "would lie inside it"),
        ("new", "here/photo.png", "would replace the input"),
        ("names.txt", "new", "would replace the input"),
        ("model/model.json", "new", "would replace the input"),
    ],
)
def test_outputs_replace_neither_each_other_nor_an_input(
    base, photos, tmp_path, monkeypatch, capsys, table, features, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base, "model")
    shutil.copy(photos / "val/red/0.png", "photo.png")
    (tmp_path / "names.txt").write_text("a\nb\nc\nd\n")
    (tmp_path / "old").write_text("kept")
    (tmp_path / "hard").hardlink_to("old")
    (tmp_path / "here").symlink_to(".")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    written = ("--csv", table, "--features", features, "--overwrite")
    assert message in refusal(capsys, "predict", "model", "photo.png", "--classes", "names.txt", *written)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_file_is_not_converted_onto_itself(tiny, tmp_path, capsys):
    path = tmp_path / "a.safetensors"
    jaxres.export(tiny, path)
    assert "would replace the input" in refusal(capsys, "convert", path, path, "--overwrite")
