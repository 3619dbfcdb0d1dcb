"""The regularisers against the formulas, loop by loop, and the steps on the simplex."""

import itertools
import math

import jax
import numpy as np
import pytest
from helpers import networks
from helpers.support import flat
from scipy import special

import jaxres
from jaxres.splitting import assignments, regularizers
from jaxres.splitting.layout import Layout, Tree
from jaxres.tasks import grouping

RNG = np.random.default_rng(0)


def overlap(a):
    groups, size = a.shape
    total = sum(a[g, d] * a[h, d] for g, h in itertools.combinations(range(groups), 2) for d in range(size))
    return total / (size * (groups - 1) / (2 * groups))


def uniform(a):
    return sum(sum(row) ** 2 for row in a) / (a.shape[1] ** 2 / len(a))


def weight_split(kernel, p, q):
    *window, ins, outs = kernel.shape
    m, total = [[np.mean(np.square(kernel[..., i, j])) for j in range(outs)] for i in range(ins)], 0
    for g in range(len(p)):
        for i in range(ins):
            total += (
                (1 - p[g, i])
                * math.sqrt(sum(m[i][j] * q[g, j] ** 2 for j in range(outs)))
                / (ins * outs**0.5)
            )
        for j in range(outs):
            total += (
                (1 - q[g, j]) * math.sqrt(sum(m[i][j] * p[g, i] ** 2 for i in range(ins))) / (ins**0.5 * outs)
            )
    return total / (2 * (len(p) - 1) / math.sqrt(math.prod(window) * ins) / len(p))


def soft(groups, size):
    return special.softmax(RNG.normal(size=(groups, size)), 0).astype("f4")


def hard(owners, groups):
    return np.eye(groups, dtype="f4")[:, owners]


@pytest.mark.parametrize(("groups", "shape"), [(2, (3, 3, 5, 7)), (3, (1, 1, 6, 4)), (4, (9, 5))])
def test_the_formulas(groups, shape):
    kernel, p, q = RNG.standard_normal(shape, "f4"), soft(groups, shape[-2]), soft(groups, shape[-1])
    found = regularizers.overlap(p), regularizers.uniform(p), regularizers.weight_split(kernel, p, q)
    assert found == pytest.approx((overlap(p), uniform(p), weight_split(kernel, p, q)), rel=1e-5)


def test_the_known_values():
    even, equal, one = np.full((4, 64), 0.25, "f4"), hard(np.arange(64) % 4, 4), hard([0] * 64, 4)
    assert [float(regularizers.overlap(a)) for a in (even, equal, one)] == [1, 0, 0]
    assert [float(regularizers.uniform(a)) for a in (even, equal, one)] == [1, 1, 4]
    kernel = RNG.standard_normal((3, 3, 64, 64), "f4") / math.sqrt(9 * 64)
    assert regularizers.weight_split(kernel, even, even) == pytest.approx(1, abs=0.02)
    assert regularizers.weight_split(kernel * (equal.T @ equal)[None, None], equal, equal) < 1e-6


@pytest.mark.parametrize("owners", [[0, 1, 0, 1], [0, 0, 0, 0]])
def test_gradients_are_finite_where_assignments_are_0_and_1(owners):
    a = hard(owners, 2)
    gradients = jax.grad(regularizers.weight_split, (0, 1, 2))(a.T @ a, a, a)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize(("counts", "parents"), [((4, 2), (0, 0, 1, 1)), ((5, 2), (0, 0, 0, 1, 1))])
def test_parents_take_consecutive_children(counts, parents):
    assert Tree.even(counts).levels[1] == parents


def test_a_wide_resnet_has_the_published_assignments():
    layout = Layout.of(jaxres.create("wrn16_1", 100), Tree.even((4, 4, 2)))
    shapes = sorted(value.shape for value in assignments.start(layout, "softmax", 0).values())
    # p3, r31, r32; p2; r21, r22, p1; q1.
    assert shapes == [(2, 16), (2, 32), (2, 32), (4, 32), (4, 64), (4, 64), (4, 64), (4, 100)]


@pytest.mark.parametrize("weighted", [False, True])
def test_a_networks_terms_follow_the_published_wiring(weighted):
    model = networks.network("basic")
    layout, weights = Layout.of(model, Tree.even((4, 2))), flat(model.variables)
    q1, p1, p2, r21, r22 = soft(4, 4), soft(4, 32), soft(2, 16), soft(2, 32), soft(2, 32)
    published = {"q1": q1, "p1": p1, "p2": p2, "r21": r21, "r22": r22}
    ours = assignments.stored(layout, {f"group/split_{name}/q": value for name, value in published.items()})
    q2 = np.stack([p1[0] + p1[1], p1[2] + p1[3]])
    wiring = {"head": (p1, q1), "stage2/block0/shortcut/conv": (p2, q2)}
    wiring |= {"stage2/block0/conv1": (p2, r21), "stage2/block0/conv2": (r21, q2)}
    wiring |= {"stage2/block1/conv1": (q2, r22), "stage2/block1/conv2": (r22, q2)}
    splits = [
        weight_split(np.asarray(weights[f"params/{path}/kernel"]), *sides) for path, sides in wiring.items()
    ]
    expected = {"weight_split": np.average(splits, weights=splits if weighted else None)}
    for term in (overlap, uniform):
        expected[term.__name__] = np.mean([(term(p1) + term(q1)) / 2, term(p2), term(r21), term(r22)])
    variables = weights | {f"params/group/{name}/q": value.astype("f4") for name, value in ours.items()}
    found = jax.jit(lambda v: grouping.terms(layout, v, weighted))(variables)
    assert {name: float(value) for name, value in found.items()} == pytest.approx(expected, rel=1e-5)


def test_a_step_on_the_simplex():
    q = np.float32([[0.5, 0.99999, 0.7], [0.3, 0.00001, 0.1], [0.2, 0, 0.2]])
    gradient = np.float32([[1, 0, 0], [2, 5, 4], [-1, -2, 0]])
    # The second column may not push its empty entry further down. The third would pass 0, so it is cut to a quarter.
    expected = [[1, 2, -1], [1, 0, 1], [-2, -2, 0]]
    np.testing.assert_allclose(assignments.along_simplex(q, gradient, 0.1), expected, atol=1e-5)
    np.testing.assert_allclose(
        assignments.onto_simplex(np.float32([[1.2], [-0.2]])), [[1], [1e-5 / 1.2]], rtol=1e-4
    )


@pytest.mark.parametrize("name", ["resnet20", "resnet56"])
def test_the_default_gammas_make_one_large_group_cost_more_than_two_equal_ones(name):
    model = jaxres.create(name, 10)
    layout = Layout.of(model, Tree.even((2, 2)))
    variables = flat(model.variables)
    gammas = grouping.default_gammas(layout, variables | assignments.start(layout, "simplex", 0), True)

    def penalty(share_of_the_stream):
        own = {}
        for bundle in layout.bundles:
            first = np.arange(len(bundle.units)) < len(bundle.units) * (
                0.5 if bundle.level else share_of_the_stream
            )
            own[f"params/group/{bundle.name}/q"] = np.stack([first, ~first]).astype(np.float32)
        return np.dot(gammas, list(grouping.terms(layout, variables | own, True).values()))

    assert penalty(0.5) < penalty(0.9) < penalty(1)
