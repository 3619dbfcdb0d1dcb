"""The path language."""

import fnmatch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxres import JaxresError, paths

KEYS = [
    "params/stem/conv/kernel",
    "params/stage1/block1/norm1/scale",
    "params/stage1/block10/conv1/kernel",
    "params/head/bias",
    "batch_stats/stage1/block1/norm1/mean",
]
segments = st.sampled_from(["a", "ab", "b1", "b10", "c.d", "e+"])
some_paths = st.sets(st.lists(segments, min_size=3, max_size=3).map("/".join), min_size=1, max_size=12).map(
    sorted
)
some_patterns = st.lists(segments | st.sampled_from(["*", "**", "a*", "*1*"]), min_size=1, max_size=4)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("stage1/block1", [1, 4]),
        ("/stage1/", [1, 2, 4]),
        ("stage*/block*/conv1", [2]),
        ("**/kernel", [0, 2]),
        ("**/head", [3]),
        ("batch_stats", [4]),
        ("params/stage1/block1", [1]),
        (r"re:norm\d/(scale|mean)$", [1, 4]),
    ],
)
def test_patterns(pattern, expected):
    assert paths.select(pattern, KEYS) == [KEYS[index] for index in expected]


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        ("stge1", "'stage1'"),
        ("kernel", r"'\*\*/kernel'"),
        ("stage1.block1", "'stage1/block1'"),
        ("re:(", "regular"),
    ],
)
def test_a_pattern_that_matches_nothing_is_an_error_with_advice(pattern, advice):
    with pytest.raises(JaxresError, match=advice):
        paths.select(["stem", pattern], KEYS)


@pytest.mark.parametrize(
    ("rules", "old", "new"),
    [
        (
            {"CascadeFeatureFusion_0": "CascadeFeatureFusion"},
            "CascadeFeatureFusion_0/w",
            "CascadeFeatureFusion/w",
        ),
        ({r"re:^layer(\d+)_(\d+)": r"stage\1/block\2"}, "layer3_11/w", "stage3/block11/w"),
        ({"layer*/*": "stage*/block*"}, "params/layer3/11/w", "params/stage3/block11/w"),
        ({"module": "", "**/gamma": "**/scale"}, "module/bn/gamma", "bn/scale"),
        ({"**": "backbone/**"}, "params/stem/w", "params/backbone/stem/w"),
    ],
)
def test_renaming(rules, old, new):
    assert paths.rename(rules, [old]) == {old: new}


def test_rules_swap_and_never_merge():
    assert paths.rename({"a": "b", "b": "a"}, ["a/w", "b/w"]) == {"a/w": "b/w", "b/w": "a/w"}
    with pytest.raises(JaxresError, match="both a/w and b/w"):
        paths.rename({"a": "b"}, ["a/w", "b/w"])


def matches(pattern, path):
    """The language's definition, segment by segment."""
    if not pattern:
        return True
    if pattern[0] == "**" and len(pattern) > 1:
        return any(matches(pattern[1:], path[skipped:]) for skipped in range(len(path) + 1))
    return bool(path) and fnmatch.fnmatchcase(path[0], pattern[0]) and matches(pattern[1:], path[1:])


@given(some_paths, some_patterns)
def test_matching_follows_the_definition_in_every_collection(found, pattern):
    keys = [f"{collection}/{path}" for collection in ("params", "batch_stats") for path in found]
    assert list(paths.matching("/".join(pattern), keys)) == [
        key for key in keys if matches(pattern, key.split("/")[1:])
    ]


@given(some_paths, st.data())
def test_a_summary_selects_exactly_what_it_summarises(found, data):
    chosen = data.draw(st.sets(st.sampled_from(found)))
    assert set(paths.select(paths.summarize(chosen, found), found)) == chosen
