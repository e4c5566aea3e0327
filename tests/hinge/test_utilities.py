"""`init`, `fix_thresholds`, and the statistics of a forest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops import hinge
from tests.helpers import assert_close, assert_equal, normal
from tests.hinge.data import trees
from tests.oracles import hinge as oracle
from tests.oracles.hinge import dead_leaves, walk

each_kind = pytest.mark.parametrize("kind", ["tree", "fern"])
KEY = jax.random.key(0)


def test_init_distributions():
    thresholds, ordinals, weights = hinge.init(
        KEY, 6, 40, 6, kernel_size=(3, 2), groups=2, extra=(2,)
    )
    assert (thresholds.shape, ordinals.shape) == ((40, 3, 63),) * 2
    assert weights.shape == (40, 3, 64, 2)
    roots = thresholds[..., 0]  # These are never moved.
    assert -3 <= roots.min() < -2.7 < 2.7 < roots.max() <= 3
    assert np.unique(ordinals).tolist() == list(range(6))
    np.testing.assert_allclose([weights.mean(), weights.std()], [0, 1], atol=0.03)


def test_init_sequential_fern():
    arrays = hinge.init(KEY, 3, 2, 5, kind="FERN", ordinals="sequential", dtype=jnp.bfloat16)
    assert [a.dtype for a in arrays] == ["bfloat16", "int32", "bfloat16"]
    assert arrays[1].tolist() == [[0, 1, 2, 0, 1], [2, 0, 1, 2, 0]]


def test_init_counts_on_through_the_trees():
    _, ordinals, _ = hinge.init(KEY, 100, 3, 2, ordinals="sequential")
    assert ordinals.tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    _, ordinals, _ = hinge.init(KEY, 2, 2, 2, kernel_size=(5,), kind="fern", ordinals="sequential")
    assert ordinals.tolist() == [[[0, 1], [2, 3]], [[4, 0], [1, 2]]]


@pytest.mark.parametrize(
    ("outputs", "options"),
    [(100, {}), (3, {"kernel_size": (2, 2)}), (100, {"dtype": jnp.bfloat16})],
    ids=str,
)
@pytest.mark.costly(1)
def test_init_leaves_no_leaf_dead(outputs, options):
    thresholds, ordinals, _ = hinge.init(KEY, 9, outputs, 6, **options)
    assert dead_leaves(thresholds, ordinals) == 0
    assert dead_leaves(np.flip(thresholds, -1), ordinals) > 0


def test_init_leaves_the_thresholds_of_ferns_uniform():
    thresholds, _, _ = hinge.init(KEY, 1, 2000, 3, kind="fern")
    assert np.abs(thresholds).max() <= 3
    np.testing.assert_allclose(np.std(thresholds, 0), 3**0.5, rtol=0.04)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"depth": 0}, ValueError, "depth must be between 1 and 24"),
        ({"kernel_size": 3}, TypeError, "kernel_size must be a tuple"),
        ({"kernel_size": (3,), "groups": 3}, ValueError, "groups.* must divide"),
        ({"groups": 2}, ValueError, "groups must be 1"),
        ({"ordinals": "sorted"}, ValueError, "ordinals must be one of"),
        ({"dtype": jnp.int32}, TypeError, "dtype must be float32.*got int32"),
    ],
)
def test_init_errors(options, error, message):
    with pytest.raises(error, match=message):
        hinge.init(KEY, **{"in_features": 4, "out_features": 6, "depth": 2, **options})


def test_fix_thresholds_moves_exactly_the_unreachable_ones():
    old, ordinals, _ = trees(0, (5, 2), 6, 2)
    new = np.asarray(hinge.fix_thresholds(old, ordinals))

    def visit(tree, node, intervals):
        if node < 63:
            feature, threshold = ordinals[tree][node], new[tree][node]
            low, high = intervals[feature]
            assert low < threshold < high
            assert (threshold == old[tree][node]) == (low < old[tree][node] < high)
            visit(tree, 2 * node + 1, {**intervals, feature: (low, threshold)})
            visit(tree, 2 * node + 2, {**intervals, feature: (threshold, high)})

    for tree in np.ndindex(5, 2):
        visit(tree, 0, dict.fromkeys((0, 1), (-np.inf, np.inf)))
    assert (new != old).any()


@each_kind
def test_leaf_map_and_reachability(kind):
    x, (thresholds, ordinals, _) = normal(0, (6, 5, 4)), trees(1, (3,), 3, 4, kind=kind)
    x[0, 0], ordinals[2, 1] = np.nan, 4
    expected = np.empty((6, 5, 3), np.int32)
    for n, i, o in np.ndindex(expected.shape):
        expected[n, i, o] = (walk(x[n, i], thresholds[o], ordinals[o], kind, np.float32) or [-1])[0]
    counts = np.int32([[np.sum(expected[..., o] == leaf) for leaf in range(8)] for o in range(3)])

    for axis in (-1, 1):
        args, options = (np.moveaxis(x, -1, axis), thresholds, ordinals), {"channel_axis": axis}
        assert_equal(hinge.leaf_map(*args, kind=kind, **options), np.moveaxis(expected, -1, axis))
        assert_equal(hinge.reachability(*args, kind=kind, **options), counts)


@each_kind
def test_margin_map(kind):
    x, (thresholds, ordinals, _) = normal(0, (6, 5, 4)), trees(1, (3,), 3, 4, kind=kind)
    x, thresholds = (
        np.round(2 * x).astype(jnp.bfloat16),
        np.round(thresholds) + 2**-12,
    )  # With ties.
    x[0, 0], ordinals[2, 1] = np.nan, 4
    margins, nodes = np.empty((6, 5, 3), np.float32), np.empty((6, 5, 3), np.int32)
    for n, i, o in np.ndindex(nodes.shape):
        path = walk(x[n, i], thresholds[o], ordinals[o], kind, np.float32)
        _, nodes[n, i, o], margins[n, i, o] = path or (None, -1, np.nan)

    for axis in (-1, 1):
        args = np.moveaxis(x, -1, axis), thresholds, ordinals
        got = hinge.margin_map(*args, kind=kind, channel_axis=axis)
        assert_equal(got, (np.moveaxis(margins, -1, axis), np.moveaxis(nodes, -1, axis)))

    slopes = jax.grad(lambda t: hinge.margin_map(x, t, ordinals, kind=kind)[0].sum())(thresholds)
    counts = (nodes[..., None] == np.arange(ordinals.shape[1])).sum((0, 1))
    np.testing.assert_array_equal(slopes, -counts)


@each_kind
def test_path_map(kind):
    x, (thresholds, ordinals, _) = normal(0, (6, 5, 4), "bfloat16"), trees(1, (2,), 3, 4, kind=kind)
    x[0, 0, ordinals[0, 2]], x[1, 1] = np.nan, np.nan
    if kind == "tree":
        ordinals[1, 1] = 4
    margins, nodes = np.empty((6, 5, 2, 3), np.float32), np.empty((6, 5, 2, 3), np.int32)
    for n, i, o in np.ndindex(6, 5, 2):
        path = oracle.path(x[n, i], thresholds[o], ordinals[o], kind, np.float32)
        margins[n, i, o], nodes[n, i, o] = path

    def mapped(x, thresholds=thresholds, **options):
        return hinge.path_map(x, thresholds, ordinals, kind=kind, **options)

    assert_equal(mapped(x), (margins, nodes))
    assert_equal(jax.vmap(mapped)(x[:, 0]), (margins[:, 0], nodes[:, 0]))
    assert_equal(mapped(x[:0]), (margins[:0], nodes[:0]))
    planar = mapped(np.moveaxis(x, 2, 1), channel_axis=1)
    assert_equal(planar, (np.moveaxis(margins, 2, 1), np.moveaxis(nodes, 2, 1)))

    d_x, d_thresholds = jax.grad(lambda *a: mapped(*a)[0].sum(), (0, 1))(x, thresholds)
    visits = (nodes[..., None] == np.arange(ordinals.shape[1])).sum(3)
    np.testing.assert_array_equal(d_thresholds, -visits.sum((0, 1)))
    tests = ordinals[..., None] == np.arange(4)
    assert_equal(d_x, np.einsum("niok,okc->nic", visits, tests).astype(x.dtype))


def test_median_thresholds_balance_a_tree():
    x, (_, ordinals, _) = normal(0, (16, 5, 8)), trees(1, (20,), 4, 5)
    thresholds = hinge.median_thresholds(x, ordinals, channel_axis=1)
    assert (hinge.reachability(x, thresholds, ordinals, channel_axis=1) == 8).all()


def test_median_thresholds_of_a_fern():
    x, (_, ordinals, _) = normal(0, (31, 5)), trees(1, (3,), 4, 5, kind="fern")
    assert_close(hinge.median_thresholds(x, ordinals, kind="fern"), np.median(x, 0)[ordinals])


def test_median_thresholds_at_the_edges():
    ordinals = np.int32([[0, 0, 0], [0, 9, 0]])
    got = hinge.median_thresholds(np.float32([[5], [np.nan]]), ordinals)
    np.testing.assert_array_equal(got, [[5, 5, 0], [5, np.nan, 0]])
    got = hinge.median_thresholds(np.zeros((0, 1)), ordinals)
    np.testing.assert_array_equal(got, [[0, 0, 0], [0, np.nan, 0]])

    neighbours, root = np.float32([[1 + 2**-23], [1 + 2**-22]]), ordinals[:1, :1]
    thresholds = hinge.median_thresholds(neighbours, root)
    assert hinge.reachability(neighbours, thresholds, root).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    "name", ["path_map", "margin_map", "leaf_map", "reachability", "median_thresholds"]
)
@pytest.mark.costly
def test_on_an_explicit_mesh(name):
    x, (thresholds, ordinals, _) = normal(0, (4, 3, 2)), trees(1, (3,), 2, 2)
    nodes = (ordinals,) if name == "median_thresholds" else (thresholds, ordinals)
    axes = (AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("rows", "channels"), axes, devices=jax.devices("cpu"))
    sharded = jax.device_put(x, NamedSharding(mesh, P("rows", None, "channels")))
    got = getattr(hinge, name)(sharded, *nodes)
    assert_equal(got, getattr(hinge, name)(x, *nodes))
    for array in jax.tree.leaves(got):
        assert jax.typeof(array).sharding.spec[0] == ("rows" if name.endswith("map") else None)


X, ONE = normal(0, (3, 2)), np.ones((3, 1), "float32")
SHALLOW = {
    "forest": lambda *a, **o: jax_ops.hinge_forest(X, *a, **o),
    "mixed": lambda *a, **o: jax_ops.hinge_forest(X, *a, mix=ONE[: len(a[0])], **o),
    "conv": lambda *a, **o: jax_ops.hinge_conv(X[..., None], *(p[:, None] for p in a), 2, **o),
    "leaf_map": lambda *a, **o: hinge.leaf_map(X, *a[:2], **o),
    "margin_map": lambda *a, **o: hinge.margin_map(X, *a[:2], **o),
    "path_map": lambda *a, **o: hinge.path_map(X, *a[:2], **o),
    "greedy_splits": lambda *a, **_: hinge.greedy_splits(KEY, X, X[:, 0], len(a[0]), 1),
    "reachability": lambda *a, **o: hinge.reachability(X, *a[:2], **o),
    "median_thresholds": lambda *a, **o: hinge.median_thresholds(X, a[1], **o),
    "fix_thresholds": lambda *a, **_: hinge.fix_thresholds(*a[:2]),
    "init": lambda *a, **o: hinge.init(KEY, 2, len(a[0]), 1, **o),
}


@each_kind
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "count"),
    [(n, c) for n in SHALLOW for c in (2, 0) if c or n not in ("conv", "init")],
)
def test_loops_without_a_turn_run_with_jit_disabled(name, count, kind):
    """Trees of depth 1 have no level below the root, and a forest may have no tree."""
    arrays = trees(0, (count,), 1, 2, kind=kind)
    with jax.disable_jit():
        got = SHALLOW[name](*arrays, kind=kind)
    assert_close(got, SHALLOW[name](*arrays, kind=kind))
