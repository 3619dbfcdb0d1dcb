"""Partial restore, and its account."""

import ast
import re

import jax
import numpy as np
import psutil
import pytest
import safetensors.numpy
from helpers.support import changed, flat, gap, images, plain_model, tiny_model
from hypothesis import given
from hypothesis import strategies as st

import jaxres
from jaxres.surgery import trees


def suggested(error, rule):
    return ast.literal_eval(re.search(rf"{rule}=(\[.*?\]|\{{.*?\}})", str(error.value))[1])


def test_a_whole_restore_takes_weights_names_and_preprocessing(tiny, tmp_path):
    source = tiny.replace(classes=list("abcd"), preprocessing=tiny.preprocessing.replace(mean=(1, 2, 3)))
    jaxres.save(source, tmp_path)
    model, report = jaxres.restore(tiny_model(seed=1), tmp_path)
    assert not changed(model, source)
    assert (model.classes, model.preprocessing) == (source.classes, source.preprocessing)
    assert report.counts["loaded"] == len(report.rows) == len(flat(tiny.variables))


def test_a_restore_that_matches_no_name_suggests_the_rename_that_works(tiny):
    source = jaxres.rename(tiny, {"**": "module/backbone/**"})
    for strict in (True, False):
        with pytest.raises(jaxres.JaxresError, match="Nothing was restored") as error:
            jaxres.restore(tiny_model(seed=1), source, strict=strict)
    model, report = jaxres.restore(tiny_model(seed=1), source, rename=suggested(error, "rename"))
    assert not changed(model, tiny)
    assert report.counts["renamed"] == len(report.rows)


@pytest.mark.parametrize("into_deeper", [True, False])
def test_another_depth_is_an_error_that_lists_the_paths(tiny, into_deeper):
    target, source = (tiny_model(1, depths=(2, 3)), tiny)[:: 1 if into_deeper else -1]
    with pytest.raises(jaxres.JaxresError, match="stage1/block1, stage2/block1, stage2/block2") as error:
        jaxres.restore(target, source)
    by_rule, _ = jaxres.restore(target, source, skip=suggested(error, "skip"))
    loosely, report = jaxres.restore(target, source, strict=False)
    assert not changed(by_rule, loosely)
    assert changed(loosely, target) == set(flat(tiny.variables))
    assert report.counts["missing" if into_deeper else "unused"] == 3 * 10


def test_a_shape_clash_gives_both_shapes(tiny):
    with pytest.raises(jaxres.JaxresError, match=r"source \(16, 4\), target \(16, 9\).*skip=\['head'\]"):
        jaxres.restore(tiny_model(num_classes=9), tiny)


@pytest.mark.parametrize(
    "rule", [{"skip": ["haed"]}, {"skip": "haed"}, {"rename": {"haed": "x"}}, {"rename": ["haed -> x"]}]
)
def test_a_mistyped_rule_gets_the_nearest_match(tiny, rule):
    with pytest.raises(jaxres.JaxresError, match="Did you mean 'head'"):
        jaxres.restore(tiny, tiny, **rule)


def test_every_class_of_tensor_is_reported_as_text_and_for_a_notebook():
    two, three = np.ones(2, "f4"), np.ones(3, "f4")
    target = dict.fromkeys(["same", "new", "half", "column", "<skip>", "absent", "clash"], 0 * two)
    source = {"same": two, "old": two, "half": two.astype("f2"), "column": two[:, None], "<skip>": two}
    source |= {"clash": three, "extra": two, "global_step": np.int64(7)}
    restored, report = jaxres.restore(target, source, skip="<skip>", rename={"old": "new"}, strict=False)
    assert {status: report[status] for status in report.counts} == {
        "loaded": ["same"],
        "renamed": ["new"],
        "cast": ["half"],
        "adapted": ["column"],
        "skipped": ["<skip>"],
        "missing": ["absent"],
        "unused": ["extra"],
        "shape clash": ["clash"],
        "training state": ["global_step"],
    }
    assert changed(restored, target) == {"same", "new", "half", "column"}
    assert len(str(report).splitlines()) == 10
    assert "&lt;skip&gt;" in report._repr_html_()


def filled_with(value):
    keys = st.sampled_from([f"{c}/{a}/{b}" for c in ("params", "batch_stats") for a in "xyz" for b in "uv"])
    return st.dictionaries(
        keys, st.builds(np.full, st.integers(1, 2), st.just(value), st.sampled_from(["f2", "f4"]))
    )


@given(filled_with(0), filled_with(1), st.sets(st.sampled_from("xyz")))
def test_each_tensor_of_both_sides_is_in_one_row_and_the_rows_are_true(target, source, skip):
    target["params/common/w"], source["params/common/w"] = np.zeros(1), np.ones(1)
    skip = [path for path in skip if any(f"/{path}/" in key for key in target)]
    restored, report = jaxres.restore(trees.nest(target), trees.nest(source), skip=skip, strict=False)
    assert sorted(row.target for row in report.rows if row.target) == sorted(target)
    assert sorted(row.source for row in report.rows if row.source) == sorted(source)
    for row in filter(lambda row: row.target, report.rows):
        value, wanted = flat(restored)[row.target], target[row.target]
        assert (value.shape, value.dtype) == (wanted.shape, wanted.dtype)
        assert value.all() == (row.status in ("loaded", "cast"))
        assert (row.status == "skipped") == (row.target.split("/")[1] in skip)


def test_a_hub_models_counters_are_accounted_for():
    _, report = jaxres.restore(jaxres.create("resnet18", 10), "timm/resnet18.a1_in1k", skip=["head"])
    assert {k: n for k, n in report.counts.items() if n} == {
        "loaded": 100,
        "skipped": 2,
        "training state": 20,
    }


@pytest.mark.skipif(not psutil.LINUX, reason="counts the bytes read as Linux does")
def test_only_the_wanted_part_of_a_checkpoint_is_read(tmp_path):
    weights = {"large": np.random.default_rng(0).random(5_000_000, "f4"), "small": np.arange(4, dtype="f4")}
    jaxres.save(plain_model().replace(variables={"params": weights}), tmp_path)
    before = psutil.Process().io_counters().read_chars
    restored, _ = jaxres.restore({"params": {"small": np.zeros(4, "f4")}}, tmp_path)
    assert psutil.Process().io_counters().read_chars - before < 5_000_000
    assert restored["params"]["small"].tolist() == [0, 1, 2, 3]


def test_a_head_is_reordered_by_class_name_and_a_stem_is_adapted(tiny):
    source, grey = (
        tiny.replace(classes=list("abcd")),
        np.random.default_rng(0).integers(0, 256, (16, 16), "u1"),
    )
    model, report = jaxres.restore(tiny_model(1).replace(classes=list("dcba")), source)
    assert gap(model(images()), source(images())[:, ::-1]) < 1e-6
    assert report["adapted"] == ["head/bias", "head/kernel"]
    model, report = jaxres.restore(tiny_model(1, in_channels=1), tiny)
    assert report["adapted"] == ["stem/conv/kernel"]
    assert gap(model(images(channels=1)), tiny(images(channels=1).repeat(3, -1))) < 1e-5
    assert model.preprocess([grey]).shape == (1, 16, 16, 1)


def test_a_users_module_is_filled_from_a_pytorch_file_of_no_known_network(tmp_path):
    weight = np.random.default_rng(0).random((8, 3, 3, 3), "f4")
    tensors = {"features.0.weight": weight, "features.1.running_var": np.full(8, 5, "f4")}
    safetensors.numpy.save_file(tensors, tmp_path / "mine.safetensors")
    rules = {"features/0": "first", "features/1": "first_norm"}
    variables, _ = jaxres.restore(plain_model().variables, tmp_path, rename=rules, strict=False)
    assert np.array_equal(variables["params"]["first"]["kernel"], weight.transpose(2, 3, 1, 0))
    assert isinstance(variables["batch_stats"]["first_norm"]["var"], jax.Array)
    assert variables["batch_stats"]["first_norm"]["var"].tolist() == [5] * 8


def test_a_convolutions_bias_goes_into_the_batch_norm_after_it(tiny):
    graph = tiny.graph.with_nodes(tiny.graph.by_name["stem/conv"].changed(bias=True))
    bias = {"params/stem/conv/bias": np.linspace(-1, 1, 8, dtype="f4")}
    source = tiny.replace(network=graph, variables=trees.nest(flat(tiny.variables) | bias))
    model, report = jaxres.restore(tiny_model(1), source)
    assert gap(model(images()), source(images())) < 1e-5
    assert report["adapted"] == ["stem/norm/mean", "stem/conv/bias"]


def test_equal_shapes_with_other_strides_are_said(capsys):
    jaxres.restore(tiny_model(name="resnet50"), tiny_model(name="resnet50", epsilon=1.001e-5))
    assert not capsys.readouterr().err
    jaxres.restore(tiny_model(name="resnet50"), tiny_model(name="resnet50", stride="v1"))
    assert "differs in stride at stage2/block0/conv1, stage2/block0/conv2" in capsys.readouterr().err
