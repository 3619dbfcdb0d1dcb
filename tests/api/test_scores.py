"""A score means what it says: through the public calls, on data that would flatter it."""

import csv
import os
import shutil

import numpy as np
import pytest
from helpers import photos
from helpers.support import QUICK, command, refusal, tiny_model, write_classes
from scipy import stats

import jaxres
from jaxres.cli.main import main
from jaxres.data import dividing
from jaxres.runs import feeding

FLAGS = ("--batch-size", 8, "--max-steps", 6, "--no-report")


def numbers(names):
    return {int(os.path.basename(name).split(".")[0].split()[0]) for name in names}


@pytest.fixture(scope="module")
def first(tmp_path_factory, tiny):
    """40 photos, and a run on them."""
    root = tmp_path_factory.mktemp("first")
    data = photos.write(root / "data", photos.classes(range(40)))
    return data, jaxres.finetune(tiny, data, out=root / "run", **QUICK)


def test_copies_stay_on_one_side_and_count_once_in_the_interval(tmp_path, base, capsys):
    for version in range(3):
        names = {f"{'ab'[n % 2]}/{n} ({version}).png": n for n in range(40)}
        photos.write(tmp_path / "data", names, version)
    found, said = command(
        capsys, "finetune", tmp_path / "data", "--from", base, "--out", tmp_path / "run", *FLAGS
    )
    parts = photos.split_of(tmp_path / "run")
    assert (len(parts["train"]), len(parts["val"]), found["count"]) == (96, 24, 24)
    assert not numbers(parts["train"]) & numbers(parts["val"])
    assert "80 images repeat another" in said
    assert (found["chose_model"], found["seen_in_training"]) == (True, 0)
    assert np.ptp(found["intervals"]["top1"]) > np.ptp(stats.binomtest(12, 24).proportion_ci(method="wilson"))


def test_repeated_lines_and_groups_stay_on_one_side_and_names_stay_text(tmp_path, tiny):
    photos.write(tmp_path, {f"={n}.png": n for n in range(36)})
    lines = [f"={n}.png,{'ab'[n // 3 % 2]},{f'P{n // 3}' * (n < 18)}" for n in [*range(36), *range(18, 36)]]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,patient", *lines]))
    run = jaxres.finetune(
        tiny, tmp_path / "labels.csv", label_column="label", group_column="patient", **QUICK
    )
    with open(f"{run.out}/split.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 54
    assert all(row["image"].startswith("'=") for row in rows)
    sides = {(row["group"] or row["image"], row["part"]) for row in rows}
    assert len(sides) == 6 + 18
    assert {part for _, part in sides} == {"train", "val"}


def test_the_users_split_is_scored_whole_and_without_its_copies_and_the_test_part_leads(
    tmp_path, base, capsys
):
    data, run = tmp_path / "data", tmp_path / "run"
    photos.write(data / "train", photos.classes(range(16)))
    photos.write(data / "val", photos.classes(range(14, 24)), 1)
    photos.write(data / "test", photos.classes([0, 1, 2, *range(30, 42)]), 2)
    found, said = command(capsys, "finetune", data, "--from", base, "--out", run, *FLAGS[:-1])
    assert "Training has 2 of them, or a copy, such as a/14.png." in said
    assert {part: len(names) for part, names in photos.split_of(run).items()} == {
        "train": 16,
        "val": 10,
        "test": 15,
    }
    test = found["test"]
    assert (found["count"], found["seen_in_training"], found["without_copies"]["count"]) == (10, 2, 8)
    assert (test["count"], test["seen_in_training"], test["chose_model"]) == (15, 3, False)

    labels = {row["image"]: row["label"] for row in jaxres.predict(run, data / "test", quiet=True)}
    hits = {min(numbers([name])): label == name.split("/")[-2] for name, label in labels.items()}
    assert test["top1"] == pytest.approx(np.mean(list(hits.values())))
    assert test["without_copies"]["top1"] == pytest.approx(np.mean([hits[n] for n in range(30, 42)]))
    again = jaxres.evaluate(run, data / "test", quiet=True)
    assert again["without_copies"]["top1"] == test["without_copies"]["top1"]
    assert jaxres.evaluate(run, data, quiet=True)["chose_model"]

    capsys.readouterr()
    assert main(list(map(str, ["finetune", data, "--from", base, "--out", run, *FLAGS]))) == 0
    printed = capsys.readouterr().out
    assert printed.index(f"Test: top1 {test['top1']:.2%} (95%: ") < printed.index("Validation: ")
    assert printed.count("chose the model") == 1
    page = (run / "report.html").read_text()
    assert page.index("<h2>Test</h2>") < page.index("<h2>Validation</h2>") < page.index("chose the model")


def test_a_test_part_without_the_labels_costs_no_run(tmp_path, base, capsys):
    photos.write(tmp_path / "data/train", photos.classes(range(10)))
    photos.write(tmp_path / "data/test", {f"{n}.png": n for n in range(10, 14)})
    found, said = command(
        capsys, "finetune", tmp_path / "data", "--from", base, "--out", tmp_path / "run", *FLAGS
    )
    assert "test" not in found
    assert "Test: " in said


def test_a_score_on_training_images_is_called_that(first, tiny, capsys):
    data, run = first
    own = jaxres.finetune(tiny, data, val=data, **QUICK)
    assert own.metrics["seen_in_training"] == own.metrics["count"] == 40
    assert ": training top1" in repr(own)
    scores = jaxres.evaluate(run.model, data, quiet=True)
    assert scores["chose_model"]
    assert (scores["seen_in_training"], scores["without_copies"]["top1"]) == (32, run.metrics["top1"])
    with pytest.raises(jaxres.JaxresError, match=r"was trained on the images of .* --val"):
        jaxres.prune(own.model, data, keep=0.5, **QUICK)


@pytest.mark.parametrize("source", ["run", "model", "saved", "pruned", "converted data"])
def test_a_later_stage_validates_on_nothing_that_was_trained_on(first, tmp_path, source):
    run, grown = first[1], tmp_path / "grown"
    if source == "converted data":
        photos.write(
            grown, {name.replace(".png", " new.jpg"): n for name, n in photos.classes(range(44)).items()}, 3
        )
    else:
        photos.write(
            grown, {name.replace(".", " moved."): n for name, n in photos.classes(range(44)).items()}
        )
        photos.write(grown, {f"{'ab'[n % 2]}/{n} small.png": n for n in range(0, 40, 3)}, 2)
    start = run.model if source == "model" else run.out
    if source in ("saved", "pruned"):
        model = jaxres.load(run.out)
        jaxres.save(
            jaxres.prune(model, keep=0.5, quiet=True) if source == "pruned" else model,
            start := tmp_path / "m",
        )
    if source == "run":
        jaxres.prune(start, grown, out=tmp_path / "later", keep=0.5, seed=1, **QUICK)
    else:
        jaxres.finetune(start, grown, out=tmp_path / "later", seed=1, **QUICK)
    validated = numbers(photos.split_of(tmp_path / "later")["val"])
    assert len(validated) >= 6
    assert not validated & numbers(photos.split_of(run.out)["train"])


def test_a_later_stage_validates_on_no_new_photo_of_a_patient_that_was_trained_on(tmp_path, tiny):
    def table(name, photos_of_patients):
        photos.write(tmp_path, {f"{n}.png": n for n in photos_of_patients})
        lines = [f"{n}.png,{'ab'[patient % 2]},P{patient}" for n, patient in photos_of_patients.items()]
        (tmp_path / name).write_text("\n".join(["path,label,patient_nbr", *lines]))
        return tmp_path / name

    run = jaxres.finetune(tiny, table("one.csv", {n: n % 10 for n in range(20)}), **QUICK)
    later = jaxres.finetune(run.out, table("two.csv", {n: n % 10 for n in range(20, 40)}), seed=1, **QUICK)
    patients = [{n % 10 for n in numbers(photos.split_of(own.out)["val"])} for own in (run, later)]
    assert patients[0] == patients[1]
    assert jaxres.evaluate(run.out, tmp_path / "two.csv", quiet=True)["seen_in_training"] == 16


def test_a_test_part_that_repeats_the_validation_images_says_that_they_chose_the_model(tmp_path, tiny):
    for part, chosen in (("train", range(10)), ("val", range(10, 16)), ("test", range(10, 16))):
        photos.write(tmp_path / part, photos.classes(chosen))
    assert jaxres.finetune(tiny, tmp_path, **QUICK).metrics["test"]["chose_model"]


def test_copies_among_a_list_of_batches_are_counted(tiny):
    pixels, labels = np.stack([photos.photo(n, 16) for n in range(37)]), np.arange(40) % 4
    pixels = np.concatenate([pixels, pixels[:3]])
    batches = [(pixels[start : start + 8], labels[start : start + 8]) for start in range(0, 40, 8)]
    found = jaxres.finetune(tiny, batches, max_steps=2, quiet=True, report=False).metrics
    assert (found["count"], found["seen_in_training"], found["without_copies"]["count"]) == (8, 3, 5)


def test_a_set_too_large_to_read_is_inherited_by_name(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(dividing, "MOST_READ", 20)
    monkeypatch.setattr(dividing, "_SAMPLED", 2)
    run = jaxres.finetune(tiny, photos.write(tmp_path / "data", photos.classes(range(40))), **QUICK)
    assert jaxres.evaluate(run.model, tmp_path / "data", quiet=True)["seen_in_training"] == 32
    shutil.move(photos.write(tmp_path / "data", photos.classes(range(40, 46))), tmp_path / "moved")
    later = jaxres.finetune(run.model, tmp_path / "moved", seed=1, **QUICK)
    assert not set(photos.split_of(later.out)["val"]) & set(photos.split_of(run.out)["train"])


@pytest.mark.parametrize("most_read", [20, 100])
def test_a_change_to_a_file_outside_the_sample_makes_another_run(tmp_path, tiny, monkeypatch, most_read):
    monkeypatch.setattr(dividing, "MOST_READ", most_read)
    monkeypatch.setattr(dividing, "_SAMPLED", 2)
    monkeypatch.setattr(feeding, "_MOST_CHECKED", 10)
    monkeypatch.setattr(feeding, "_SAMPLED", 2)
    data = photos.write(tmp_path / "data", photos.classes(range(40)))
    run = jaxres.finetune(tiny, data, out=tmp_path / "run", **QUICK)
    copied = shutil.copytree(data, tmp_path / "copied")
    assert jaxres.finetune(tiny, copied, out=tmp_path / "run", **QUICK).metrics == run.metrics
    photos.write(data, {photos.split_of(run.out)["train"][1]: 99})
    with pytest.raises(jaxres.JaxresError, match=r"another run. It differs in image files\."):
        jaxres.finetune(tiny, data, out=tmp_path / "run", **QUICK)


def test_on_skewed_data_the_balanced_score_chooses(tmp_path, base, capsys):
    data = write_classes(tmp_path / "data", {"red": 45, "blue": 7}, size=8)
    run = jaxres.finetune(base, data, **QUICK | {"quiet": False})
    assert "validation loss" in (said := capsys.readouterr().err)
    assert "balanced_accuracy" in said
    assert run.described[0].name == "balanced_accuracy"
    assert np.ptp(run.metrics["intervals"]["balanced_accuracy"]) > 0.4  # One image stands for a class.
    assert jaxres.finetune(base, data, metric="top1", **QUICK).described[0].name == "top1"


@pytest.mark.parametrize("broken", [7, 36])
def test_a_set_with_many_broken_images_gives_no_score(first, tmp_path, capsys, broken):
    data = photos.write(tmp_path / "data", photos.classes(range(40)))
    for name in photos.classes(range(broken)):
        (data / name).write_text(name)
    assert f"{broken} of 40 images" in refusal(capsys, "evaluate", first[1].out, data)
    arguments = ("finetune", data, "--val", first[0], "--from", first[1].out, "--out", tmp_path / "run")
    assert "do not stand for the set" in refusal(capsys, *arguments)


@pytest.mark.parametrize("labels", [("cat", "dog"), ("0", "3")])
def test_surgery_refuses_data_with_some_of_the_classes(tmp_path, labels):
    data = write_classes(tmp_path, dict.fromkeys(labels, 5), size=8)
    model = tiny_model().replace(classes=["bird", "cat", "deer", "dog"])
    for surgery, options in ((jaxres.prune, {"keep": 0.5}), (jaxres.split, {"groups": "2"})):
        with pytest.raises(jaxres.JaxresError, match="2 of the model's 4 classes"):
            surgery(model, data, **options, **QUICK)


@pytest.mark.parametrize("call", ["evaluate", "prune", "finetune"])
def test_an_unnamed_head_is_not_matched_on_a_guess(real_data, tmp_path, capsys, call):
    source, folders = (
        real_data / "checkpoints/pytorch/resnet20-12fca82f.th",
        sorted(real_data.glob("cifar10/test/*")),
    )
    for name, folder in zip(sorted(map(str, range(1, 11))), folders, strict=True):
        (tmp_path / "numbered" / name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[:6]:
            shutil.copy(path, tmp_path / "numbered" / name)
    shutil.copytree(tmp_path / "numbered/3", tmp_path / "two/cat")
    shutil.copytree(tmp_path / "numbered/5", tmp_path / "two/dog")

    def arguments(data):
        out = ("--out", tmp_path / "out")
        return {
            "evaluate": (source, data),
            "prune": (source, "--data", data, "--keep", 0.5, *out),
            "finetune": (data, "--from", source, *out),
        }[call]

    assert "sorted as text: 1, 10, 2" in refusal(capsys, call, *arguments(tmp_path / "numbered"))
    if call != "finetune":
        assert "--classes" in refusal(capsys, call, *arguments(tmp_path / "two"))
    if call == "evaluate":
        named = jaxres.evaluate(
            source, tmp_path / "numbered", classes=sorted(map(str, range(1, 11))), quiet=True
        )
        assert named["top1"] > 0.8
