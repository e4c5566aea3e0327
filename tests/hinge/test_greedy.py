"""`greedy_splits`. Most tests share one shape, since each new one takes a compilation."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops import hinge
from jax_ops._src.hinge import counting
from jax_ops._src.testing.modes import check_needs_no_promotion
from tests.helpers import assert_equal, lowered_text, normal
from tests.oracles.hinge import examples_at_nodes, gains

KEY = jax.random.key(0)
X = normal(0, (60, 9))
TARGETS = X[:, 0] * X[:, 1] + X[:, 2] + normal(1, 60)
CLASSES = np.digitize(TARGETS, [-1, 0, 0.5, 2]).astype("int32")
each_task = pytest.mark.parametrize("labels", [CLASSES, TARGETS], ids=["gini", "squares"])


def grow(x, labels, key=KEY, **options):
    return hinge.greedy_splits(key, x, labels, 6, 5, **options)


def check(x, labels, forest):
    """Gives the number of nodes that split, and of those that had examples and did not."""
    x, (thresholds, ordinals) = np.float64(x), map(np.asarray, forest)
    assert np.isfinite(thresholds).all() and set(ordinals.flat) <= set(range(x.shape[1]))
    candidates, split, idle = math.isqrt(x.shape[1]), 0, 0
    for tree in zip(thresholds, ordinals, strict=True):
        for rows, threshold, feature in zip(examples_at_nodes(x, *tree), *tree, strict=True):
            pure = len(np.unique(labels[rows])) < 2
            options = [] if pure else [gains(values, labels[rows]) for values in x[rows].T]
            if pure or not options[feature]:
                assert pure or sum(not cuts for cuts in options) >= candidates
                assert threshold >= np.abs(x).max() + 1
                idle += len(rows) > 0
                continue
            cut = min(options[feature], key=lambda cut: abs(cut - threshold))
            assert threshold == thresholds.dtype.type(cut)
            best = np.array([max(cuts.values(), default=-1) for cuts in options])
            gain = options[feature][cut] + 1e-5 * best.max() + 1e-6 * (labels.dtype.kind != "f")
            # Which features the node drew is hidden, but it did at least as well as that many.
            assert gain >= best[feature] and (gain >= best).sum() >= candidates
            split += 1
    return split, idle


@each_task
@pytest.mark.parametrize(
    "x", [X, np.round(X), X * (np.arange(9) < 3)], ids=["real", "ties", "flat"]
)
def test_each_node_takes_its_best_split(x, labels):
    thresholds, ordinals = forest = grow(x, labels)
    assert (thresholds.shape, thresholds.dtype) == ((6, 31), "float32")
    assert (ordinals.shape, ordinals.dtype) == ((6, 31), "int32")
    split, idle = check(x, labels, forest)
    assert split > 30 and idle > 5


@pytest.mark.parametrize(
    "labels",
    [
        np.round(8 * TARGETS) + 2**23,
        TARGETS * 1e37,
        TARGETS * 1e-30,
        np.where(X[:, 3] > 1, 1e8, TARGETS),
        np.int32([-(2**31), -1, 1, 2**24 + 1, 2**24])[CLASSES],
        np.arange(60, dtype="int32") // 2,
    ],
    ids=["offset", "huge", "tiny", "outliers", "any integers", "many classes"],
)
def test_labels_of_any_size(labels):
    assert check(X, labels, grow(X, labels))[0] > 30


@each_task
def test_nothing_to_split(labels):
    assert check(X, 0 * labels, grow(X, 0 * labels)) == (0, 6 * 5)
    assert check(0 * X + 7, labels, grow(0 * X + 7, labels)) == (0, 6 * 5)


def test_a_split_without_gain_is_still_taken():
    """No one split helps with exclusive or, but two do."""
    x = np.float32(np.arange(60)[:, None] >> np.arange(9) % 2 & 1)
    labels = np.int32(x[:, 0] != x[:, 1])
    assert (grow(x, labels)[0][:, 0] == 0.5).all()


def test_extreme_features():
    labels, largest = np.arange(60, dtype="int32") % 2, np.finfo("float32").max
    for pair in (1 + 2**-23, 1 + 2**-22), (largest / 2, largest), (-largest, largest):
        thresholds, _ = grow(np.float32(pair)[labels, None].repeat(9, 1), labels)
        assert np.isfinite(thresholds).all()
        assert ((pair[0] <= thresholds[:, 0]) & (thresholds[:, 0] < pair[1])).all()


@each_task
def test_examples_that_are_not_finite_are_left_out(labels):
    x, labels, kept = X.copy(), labels.copy(), np.arange(60) >= 3
    x[0, 1], x[1, 4], x[2] = np.nan, np.inf, -np.inf
    if labels.dtype == "float32":
        labels[-2:], kept[-2:] = (np.nan, np.inf), False
    assert check(x[kept], labels[kept], grow(x, labels))[0] > 30
    assert np.isfinite(grow(x * np.nan, labels)[0]).all()


def test_each_node_draws_three_of_nine_features():
    """Feature `i` splits better than `i + 1` on both sides of 0, so the lowest one drawn wins."""
    labels = np.arange(400, dtype="int32") % 2
    x = np.float32(labels[:, None] ^ (np.arange(400)[:, None] < 16 * np.arange(1, 10)))
    _, ordinals = hinge.greedy_splits(KEY, x, labels, 1000, 2)
    expected = [math.comb(8 - feature, 2) / math.comb(9, 3) for feature in range(9)]
    shares = np.bincount(ordinals[:, 0], minlength=9) / 1000
    np.testing.assert_allclose(shares, expected, atol=0.04)
    assert not shares[7:].any()


def test_nodes_and_keys_differ_in_their_features():
    _, ordinals = grow(X, TARGETS)
    assert max(len(set(level)) for level in ordinals[:, 7:15].tolist()) > 3
    assert (ordinals != grow(X, TARGETS, jax.random.key(1))[1]).any()


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.costly(1)
def test_sums_beyond_32_bits(dtype):
    x = np.random.default_rng(0).permutation(150_000).astype("float32")[:, None]
    labels = (x[:, 0] >= 149_990).astype(dtype)
    assert hinge.greedy_splits(KEY, x, labels, 1, 1)[0] == 149_989.5


def test_both_counters_sort_and_sum_exactly():
    rng = np.random.default_rng(0)
    keys, terms = rng.integers(7, size=99, dtype="int32"), rng.integers(2**31, size=99)
    start, end = np.sort(rng.integers(100, size=(2, 50), dtype="int32"), 0)
    sums = [terms[a:b].sum() for a, b in zip(start, end, strict=True)]
    for counter in counting.Serial(), counting.Parallel():
        order = jax.jit(counter.sort_by, static_argnums=2)(keys, np.arange(99), 9)
        np.testing.assert_array_equal(order, np.argsort(keys, stable=True))
        got = jax.jit(lambda terms, c=counter: c.run_sums(terms, True)(start, end))(terms)
        np.testing.assert_allclose(got, sums, rtol=2e-7)


@each_task
@pytest.mark.costly(1)
def test_an_accelerator_grows_the_same_trees(labels, monkeypatch):
    expected = grow(X, labels)
    texts = [lowered_text(grow, X, labels, platform=platform) for platform in ("cpu", "cuda")]
    assert texts[0].count("stablehlo.sort") < texts[1].count("stablehlo.sort")
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    assert_equal(grow(X, labels, jax.random.key_data(KEY)), expected)  # Traced anew.


def test_layouts_and_an_outer_jit():
    image, labels = X.reshape(3, 4, 5, 9), CLASSES.reshape(3, 4, 5)
    assert_equal(grow(image, labels), grow(X, CLASSES))
    planar = jax.jit(functools.partial(grow, channel_axis=1))(np.moveaxis(image, 3, 1), labels)
    assert_equal(planar, grow(X, CLASSES))


def empty():
    for labels in CLASSES[:0], TARGETS[:0]:
        thresholds, ordinals = grow(X[:0], labels)
        assert thresholds.shape == (6, 31) and np.isfinite(thresholds).all()
        assert ((ordinals >= 0) & (ordinals < 9)).all()


def half():
    x, labels = X.astype(jnp.bfloat16), TARGETS.astype("float16")
    check_needs_no_promotion(grow, x, labels, platform="cuda")
    check_needs_no_promotion(grow, x, CLASSES.astype("uint8"), platform="cpu")
    assert_equal(grow(x, labels), grow(np.float32(x), np.float32(labels)))


def double():
    with jax.enable_x64():
        x = 1 + 1e-12 * np.float64(X)
        for labels in 1e12 + np.float64(TARGETS), np.int64(CLASSES) << 40:
            forest = grow(x, labels)
            assert forest[0].dtype == "float64" and check(x, labels, forest)[0] > 30


def mapped():
    keys, xs, labels = jax.random.split(KEY), np.stack([X, -X]), np.stack([CLASSES, CLASSES[::-1]])
    expected = jax.tree.map(lambda *a: np.stack(a), *map(grow, xs, labels, keys))
    assert_equal(jax.vmap(grow)(xs, labels, keys), expected)


def without_a_gradient():
    assert not np.any(jax.grad(lambda x: grow(x, x[:, 0])[0].sum())(X))


def without_alarms():
    for labels in CLASSES, TARGETS:
        error, forest = jax.jit(checkify.checkify(grow, checkify.all_checks))(X, labels)
        assert error.get() is None
        with jax.debug_nans(), jax.disable_jit():
            assert_equal(grow(X, labels), forest)


def exported():
    x, labels = jax.export.symbolic_args_specs((X, CLASSES), ("n, _", "n"))
    assert_equal(jax.export.export(jax.jit(grow))(x, labels).call(X, CLASSES), grow(X, CLASSES))


def sharded():
    with jax.default_device(jax.devices("cpu")[0]):
        expected, first = grow(X, CLASSES), grow(X[:30], CLASSES[:30])
    for kind in AxisType.Auto, AxisType.Explicit:
        mesh = jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu")[:2])
        data = jax.device_put((X, CLASSES), NamedSharding(mesh, P("rows")))
        assert_equal(grow(*data), expected)
    with jax.set_mesh(mesh):
        assert_equal(grow(*data), expected)
    forests = jax.jit(jax.shard_map(grow, mesh=mesh, in_specs=P("rows"), out_specs=P("rows")))(
        *data
    )
    assert_equal([np.asarray(array)[:6] for array in forests], list(first))


@pytest.mark.parametrize(
    "case", [empty, half, double, mapped, without_a_gradient, without_alarms, exported, sharded]
)
@pytest.mark.costly
def test_conventions(case):
    case()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": 0}, TypeError, "key must be one key from jax.random.key, got int"),
        ({"key": jax.random.split(KEY)}, TypeError, r"key must be one key.*\[2\]"),
        ({"x": CLASSES[:, None]}, TypeError, "x must be float32"),
        ({"x": X[:, :0]}, ValueError, "the number of channels of x must be"),
        ({"labels": CLASSES > 0}, TypeError, "labels must have an integer or a floating dtype"),
        ({"labels": CLASSES[:, None]}, ValueError, r"labels must .*\(60,\), got \(60, 1\)"),
        ({"out_features": -1}, ValueError, "out_features must be between 0"),
        ({"depth": 0}, ValueError, "depth must be between 1 and 24"),
        ({"channel_axis": 0}, ValueError, "channel_axis must be -1"),
    ],
)
def test_errors(change, error, message):
    arguments = {"key": KEY, "x": X, "labels": CLASSES, "out_features": 2, "depth": 2}
    with pytest.raises(error, match=f"^{message}"):
        hinge.greedy_splits(**arguments | change)
