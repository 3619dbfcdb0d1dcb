"""Pure operations on trees."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers.support import assert_close, changed, flat, tiny_model
from hypothesis import given
from hypothesis import strategies as st

import jaxres

leaves = (
    st.integers(1, 3).flatmap(lambda n: st.lists(st.integers(-9, 9), min_size=n, max_size=n)).map(np.float32)
)
names = st.sampled_from(["a", "b", "c9", "c10"])
subtrees = st.recursive(
    leaves,
    lambda inner: st.dictionaries(names, inner, min_size=1) | st.lists(inner, min_size=1),
    max_leaves=8,
)
some_trees = st.dictionaries(names, subtrees, min_size=2)


@given(some_trees, st.data())
def test_select_and_drop_divide_a_tree_and_graft_joins_it(tree, data):
    path = "/".join(data.draw(st.sampled_from(list(flat(tree)))).split("/")[: data.draw(st.integers(1, 3))])
    kept, dropped = jaxres.select(tree, path), jaxres.drop(tree, path)
    assert sorted([*flat(kept), *flat(dropped)]) == sorted(flat(tree))
    assert set(flat(kept)) == {key for key in flat(tree) if f"{key}/".startswith(f"{path}/")}
    assert not changed(jaxres.graft(dropped, tree, path), tree)


@given(some_trees)
def test_renaming_there_and_back_changes_nothing(tree):
    name = next(iter(tree))
    assert not changed(jaxres.rename(jaxres.rename(tree, {name: "x/y"}), {"x/y": name}), tree)


@given(some_trees)
def test_casting_small_integers_there_and_back_changes_nothing(tree):
    narrow = jaxres.cast(tree, "bfloat16")
    assert {leaf.dtype for leaf in flat(narrow).values()} == {jnp.dtype("bfloat16")}
    assert not changed(jaxres.cast(narrow, "float32"), tree)


@given(some_trees, st.integers(1, 5))
def test_an_average_is_linear(tree, weight):
    assert not changed(jaxres.average([tree], [weight]), tree)
    zeros = {key: 0 * leaf for key, leaf in flat(tree).items()}
    assert_close(
        jaxres.average([tree, zeros], [weight, 1]),
        {k: v * weight / (weight + 1) for k, v in flat(tree).items()},
    )


def test_counters_are_neither_cast_nor_averaged():
    first, second = ({"w": np.float32([n]), "step": np.int32(n)} for n in (1, 4))
    assert not changed(jaxres.average([first, second]), {"w": np.float32([2.5]), "step": np.int32(4)})
    assert jaxres.cast(first, "float16")["step"].dtype == np.int32


def test_models_and_checkpoints_go_through_them_too(tiny, base):
    other = tiny_model(seed=1)
    grafted = jaxres.graft(other, base, "stage2")
    assert changed(grafted, other) == set(flat(jaxres.select(tiny, "stage2")))
    assert not changed(jaxres.select(grafted, "stage2"), jaxres.select(base, "stage2"))
    mean = jaxres.average([base, other])
    assert_close(
        mean, {key: (leaf + flat(other.variables)[key]) / 2 for key, leaf in flat(tiny.variables).items()}
    )
    with pytest.raises(jaxres.JaxresError, match="do not fit"):
        jaxres.graft(other, base, "stage2", at="stage1")
    with pytest.raises(jaxres.JaxresError, match="differ in network or classes"):
        jaxres.average([tiny, tiny.replace(classes=list("abcd"))])
    with pytest.raises(jaxres.JaxresError, match="normalise their input differently"):
        jaxres.average([tiny, tiny_model(mean=0)])


def test_a_grafted_head_brings_its_class_names(tiny, base):
    target, donor = tiny.replace(classes=list("abcd")), tiny_model(1).replace(classes=list("wxyz"))
    found = [
        jaxres.graft(target, *what).classes for what in ((donor, "head"), (base, "head"), (donor, "stem"))
    ]
    assert found == [list("wxyz"), None, list("abcd")]
    assert jaxres.graft(target, donor.replace(multi_label=True), "head").multi_label


@pytest.mark.parametrize("dtype", ["int8", "bf16"])
def test_only_floats_are_cast_to(tiny, dtype):
    with pytest.raises(jaxres.JaxresError, match="floating-point dtype"):
        jaxres.cast(tiny, dtype)


def test_of_two_rename_rules_for_one_part_the_later_wins():
    renamed = jaxres.rename({"a": {"x": 1, "y": 2}}, {"a": "b", "a/x": "c/x"})
    assert renamed == {"b": {"y": 2}, "c": {"x": 1}}
