"""The archives of torch.export against PyTorch's outputs, their older layouts, and damage."""

import json
import random
import zipfile

import jax
import numpy as np
import pytest
from helpers import fuzzing
from helpers.support import changed, command, flat, gap, refusal

import jaxres
from jaxres.formats.pt2 import rules

pytestmark = pytest.mark.xdist_group("pt2")
QUICK = ["cifar:core", "assorted:plain", "fastai:training", "binary:plain"]
REFUSED = {"unknown:plain": "unknown operator aten.selu", "overwritten:plain": "a write into a view"}
SLOW = [
    "resnetblur18:plain",
    *("gated:plain", "binary:free", "labels:plain"),
    *("cifar:plain", "cifar:training", "gated:core", "fastai:plain", "fastai:core", "binary:core"),
    *(
        "resnet:free",
        "resnet:core",
        "resnet18.a1_in1k:plain",
        "resnetv2_50x1_bit:core",
        "seresnext26d_32x4d:free",
    ),
]
ENDINGS = {
    "fastai": jax.nn.softmax,
    "binary": lambda logits: jax.nn.softmax(logits)[:, 1],
    "labels": jax.nn.sigmoid,
}


def writer(oracle, folder, cases):
    oracle("torch_programs.py", folder, *cases)
    return lambda case: folder / case.replace(":", "-") / "model.pt2"


@pytest.fixture(scope="module")
def written(oracle, tmp_path_factory):
    return writer(oracle, tmp_path_factory.mktemp("programs"), [*QUICK, *REFUSED])


@pytest.fixture(scope="module")
def written_slowly(oracle, tmp_path_factory):
    return writer(oracle, tmp_path_factory.mktemp("more"), SLOW)


def assert_same_output(path, sizes):
    model, name = jaxres.load(path), path.parent.name.partition("-")[0]
    ending = ENDINGS.get(name, np.asarray)
    with np.load(path.with_name("expected.npz")) as expected:
        gaps = [gap(ending(model(expected[size])), expected[f"{size}_logits"]) for size in sizes]
    print(path.parent.name, *gaps)
    assert max(gaps) < 1e-4
    assert ("stage2/block0/conv1" in model.graph.by_name) != (name == "assorted")


@pytest.mark.parametrize("case", QUICK)
def test_outputs_match(written, case):
    assert_same_output(written(case), ["odd"])


@pytest.mark.slow
@pytest.mark.parametrize("case", SLOW)
def test_outputs_match_in_more_styles_and_at_full_size(written_slowly, case):
    assert_same_output(written_slowly(case), ["even", "odd"])


@pytest.mark.slow
def test_a_resnet_has_the_variables_of_its_state_dict(written_slowly):
    path = written_slowly("resnet:core")
    assert not changed(jaxres.load(path), jaxres.load(path.with_name("weights.pth")))


def test_batch_norms_keep_their_statistics(written):
    path = written("cifar:core")
    theirs, ours = jaxres.read_tensors(path.with_name("weights.pth")), flat(jaxres.load(path).variables)
    assert np.array_equal(ours["batch_stats/stage2/block0/norm2/var"], theirs["4.branch.4.running_var"])


def test_a_graph_that_normalises_takes_pixels_from_0_to_1(written):
    found = jaxres.load(written("binary:plain")).preprocessing
    assert (found.size, found.mean, found.std) == ((32, 32), (0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_built_is_named_and_the_tensors_are_read(written, capsys, case):
    facts, _ = command(capsys, "inspect", written(case))
    assert facts["format"] == "pt2"
    assert REFUSED[case] in facts["problem"]
    ours, theirs = (jaxres.read_tensors(written(case).with_name(n)) for n in ("model.pt2", "weights.pth"))
    assert not changed(ours, theirs)


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def packed(path, contents):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in contents.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return path


def with_nulls(value):
    """The JSON with unused fields in each union of arguments or of sizes."""
    if isinstance(value, list):
        return list(map(with_nulls, value))
    if not isinstance(value, dict):
        return value
    unused = {"as_expr": None, "as_int": None} if any(key.startswith("as_") for key in value) else {}
    return unused | {key: with_nulls(item) for key, item in value.items()}


def older(path, release):
    """The members that an earlier release would have written."""
    text, weights = members(path)["model/models/model.json"], path.with_name("weights.pth").read_bytes()
    program = json.loads(text)
    if release == "2.8":
        tensors = {"m/data/weights/model.pt": weights, "m/data/constants/model.pt": b""}
        return {"m/archive_format": "pt2", "m/models/model.json": text, **tensors}
    if release == "2.1":
        module = program["graph_module"]
        graph, specs = module["graph"], module["signature"]["input_specs"]
        graph["tensor_values"] = {name: {"meta": meta} for name, meta in graph["tensor_values"].items()}
        module["signature"] = {"user_outputs": [graph["outputs"][-1]["as_tensor"]["name"]]} | {
            f"inputs_to_{kind}s": {
                s[kind]["arg"]["name"]: s[kind][f"{kind}_name"] for s in specs if kind in s
            }
            for kind in ("parameter", "buffer")
        }
    if release < "2.3":
        program = with_nulls(program)
    state = f"serialized_state_dict.{'pt' if release == '2.7' else 'json'}"
    return {"serialized_exported_program.json": json.dumps(program), state: weights}


@pytest.mark.parametrize("release", ["2.1", "2.2", "2.7", "2.8"])
def test_older_layouts_give_the_same_model(written, tmp_path, release):
    path = written("cifar:core")
    old, new = jaxres.load(packed(tmp_path / "a.pt2", older(path, release))), jaxres.load(path)
    assert old.graph == new.graph
    assert not changed(old, new)


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["data/aotinductor/model/c.wrapper.so"], "code that AOTInductor compiled"),
        (["models/left.json", "models/right.json"], "several programs, left, right"),
    ],
)
def test_a_package_without_one_program_is_refused_as_that(tmp_path, capsys, names, problem):
    path = packed(tmp_path / "a.pt2", {f"a/{name}": "" for name in ("archive_format", *names)})
    assert problem in refusal(capsys, "inspect", path)


def test_half_a_download_is_not_taken_for_the_example_input_inside_it(written, tmp_path, capsys):
    (tmp_path / "a.pt2").write_bytes(written("cifar:core").read_bytes()[:-100])
    assert "incomplete" in refusal(capsys, "inspect", tmp_path / "a.pt2")


@pytest.mark.parametrize("count", [18, pytest.param(300, marks=pytest.mark.slow)])
def test_damaged_bytes_give_the_tensors_or_an_error(written, tmp_path, count):
    source = written("cifar:core")
    for contents in (members(source), older(source, "2.7")):
        assert fuzzing.assert_survives(packed(tmp_path / "a.pt2", contents), count=count, same=True)[
            "refused"
        ]


def rewritten(contents, scratch, count):
    """Whole archives, in whose JSON one value is another."""
    rng = random.Random(0)
    odd = [None, 0, -1, 2**40, 2**62, 1.5, float("nan"), "text", [], [0], [2**31] * 2, {}, {"as_int": 2**34}]

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            if key not in ("metadata", "device", "module_call_graph"):
                yield value, key
                yield from places(value[key]) if isinstance(value[key], dict | list) else ()

    for number in range(count):
        name = "model/models/model.json" if number % 4 else "model/data/weights/model_weights_config.json"
        root = json.loads(contents[name])
        nodes = root["graph_module"]["graph"]["nodes"] if number % 2 else None
        if number % 4 == 1:
            parent, key, value = (
                rng.choice(nodes),
                "target",
                f"torch.ops.{rng.choice(sorted(rules.RULES))}.default",
            )
        else:
            (parent, key), value = rng.choice(list(places(nodes or root))), rng.choice(odd)
        description, parent[key] = f"{value!r} for {key} of {parent}", value
        yield description, packed(scratch, contents | {name: json.dumps(root)}).read_bytes()


@pytest.mark.parametrize("count", [24, pytest.param(400, marks=pytest.mark.slow)])
def test_damaged_json_gives_a_model_or_an_error(written, tmp_path, count):
    contents = members(written("assorted:plain"))
    cases = rewritten(contents, tmp_path / "scratch", count)
    assert fuzzing.assert_survives(packed(tmp_path / "a.pt2", contents), cases=cases, load=True)["refused"]


def test_deep_nesting_and_a_huge_tensor_are_refused(written, tmp_path):
    contents, config = members(written("cifar:core")), "model/data/weights/model_weights_config.json"
    huge = json.loads(contents[config])
    huge["config"]["1.bias"]["tensor_meta"] |= {"sizes": [{"as_int": 2**40}], "strides": [{"as_int": 0}]}
    changes = [{"model/models/model.json": "[" * 10**5}, {config: "[" * 10**5}, {config: json.dumps(huge)}]
    cases = [(list(change), packed(tmp_path / "b", contents | change).read_bytes()) for change in changes]
    assert fuzzing.assert_survives(packed(tmp_path / "a.pt2", contents), cases=cases, load=True) == {
        "refused": 3
    }
