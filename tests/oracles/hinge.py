"""Hinge trees, one walk at a time. Channels come last, and sums are in float64."""

import math

import numpy as np


def walk(features, thresholds, ordinals, kind, real):
    """(leaf, node of the least margin, that margin), or None if the path is bad."""
    depth = len(thresholds) if kind == "fern" else int(math.log2(len(thresholds) + 1))
    node, leaf, best = 0, 0, None
    for level in range(depth):
        if not 0 <= int(ordinals[node]) < len(features):
            return None
        with np.errstate(invalid="ignore"):
            margin = float(real(features[int(ordinals[node])]) - real(thresholds[node]))
        if math.isnan(margin):
            return None
        if best is None or abs(margin) < abs(best[1]):
            best = node, margin
        leaf += 2**level * (margin > 0)
        node = node + 1 if kind == "fern" else 2 * node + 1 + (margin > 0)
    return leaf, *best


def path(features, thresholds, ordinals, kind, real):
    """The margins and the nodes from the root down, or NaN and -1 if the path is bad."""
    depth = len(thresholds) if kind == "fern" else int(math.log2(len(thresholds) + 1))
    if walk(features, thresholds, ordinals, kind, real) is None:
        return [math.nan] * depth, [-1] * depth
    margins, nodes = [], [0]
    for _ in range(depth):
        node = nodes[-1]
        margins.append(real(features[ordinals[node]]) - real(thresholds[node]))
        nodes.append(node + 1 if kind == "fern" else 2 * node + 1 + int(margins[-1] > 0))
    return margins, nodes[:-1]


def gains(values, labels):
    """For each threshold halfway between two values, how far the total impurity falls."""
    if np.issubdtype(labels.dtype, np.integer):  # Gini impurity is the variance of one-hot labels.
        targets = (labels[:, None] == np.unique(labels)).astype(np.float64)
    else:
        targets = np.float64(labels)[:, None] - np.float64(labels[0])

    def impurity(side):
        return np.square(side - side.mean(0)).sum()

    levels = np.unique(np.float64(values))
    return {
        cut: impurity(targets) - impurity(targets[values <= cut]) - impurity(targets[values > cut])
        for cut in levels[:-1] / 2 + levels[1:] / 2
    }


def examples_at_nodes(x, thresholds, ordinals):
    """For each node of one tree, the indices of the rows that reach it."""
    reached = [np.arange(len(x))]
    for node in range(len(thresholds) // 2):
        right = x[reached[node], ordinals[node]] > thresholds[node]
        reached += [reached[node][~right], reached[node][right]]
    return reached


def dead_leaves(thresholds, ordinals):
    """How many leaves of these trees no feature vector reaches."""
    thresholds, ordinals = np.asarray(thresholds, np.float64), np.asarray(ordinals)

    def count(tree, node, intervals):
        if node >= thresholds.shape[-1]:
            return any(low >= high for low, high in intervals.values())
        feature, cut = ordinals[tree][node], thresholds[tree][node]
        low, high = intervals.get(feature, (-np.inf, np.inf))
        left = count(tree, 2 * node + 1, {**intervals, feature: (low, min(high, cut))})
        return left + count(tree, 2 * node + 2, {**intervals, feature: (max(low, cut), high)})

    return sum(count(tree, 0, {}) for tree in np.ndindex(thresholds.shape[:-1]))


class _Sums:
    def __init__(self, x, thresholds, ordinals, weights, kind, shape, cotangent, signed):
        self.signed = signed
        double = any(a.dtype == np.float64 for a in (x, thresholds, weights))
        self.real, self.kind = np.float64 if double else np.float32, kind
        self.x, self.thresholds, self.weights = (
            np.asarray(a, np.float64) for a in (x, thresholds, weights)
        )
        self.ordinals = np.asarray(ordinals)
        self.y = np.zeros(shape)
        self.cotangent = np.zeros(shape) if cotangent is None else np.asarray(cotangent, np.float64)
        self.gradients = tuple(np.zeros(a.shape) for a in (x, thresholds, weights))

    def add(self, output, tree, sources):
        """`sources` holds each feature's index in x, or None in the padding."""
        features = [0.0 if source is None else self.x[source] for source in sources]
        found = walk(features, self.thresholds[tree], self.ordinals[tree], self.kind, self.real)
        if found is None:
            self.y[output] = np.nan
            return
        leaf, node, margin = found
        d_x, d_thresholds, d_weights = self.gradients
        with np.errstate(invalid="ignore"):
            self.y[output] += self.weights[tree][leaf] * abs(margin)
            d_weights[(*tree, leaf)] += self.cotangent[output] * abs(margin)
            sign = np.sign(margin) if self.signed else abs(np.sign(margin))
            slope = sign * np.sum(self.cotangent[output] * self.weights[tree][leaf])
            d_thresholds[(*tree, node)] -= slope
            if (source := sources[int(self.ordinals[tree][node])]) is not None:
                d_x[source] += slope


def forest(x, thresholds, ordinals, weights, *, kind="tree", cotangent=None, signed=True):
    """The result, and the gradients of x, thresholds and weights.

    Unless `signed`, every margin passes its gradient on as a positive one does.
    """
    shape = (*x.shape[:-1], len(weights), *weights.shape[2:])
    sums = _Sums(x, thresholds, ordinals, weights, kind, shape, cotangent, signed)
    for pixel in np.ndindex(x.shape[:-1]):
        sources = [(*pixel, c) for c in range(x.shape[-1])]
        for o in range(len(weights)):
            sums.add((*pixel, o), (o,), sources)
    return sums.y, sums.gradients


def mixed_forest(x, thresholds, ordinals, weights, mix, *, cotangent=None, **options):
    """The same for weighted sums of the trees, with the gradient of mix too."""
    pixels, extra, mix = x.shape[:-1], weights.shape[2:], np.asarray(mix, np.float64)
    shape = (*pixels, mix.shape[1], *extra)
    flat = math.prod(pixels), mix.shape[1], math.prod(extra)
    g = np.zeros(flat) if cotangent is None else np.asarray(cotangent, np.float64).reshape(flat)
    to_trees = np.einsum("nme,om->noe", g, mix).reshape(*pixels, len(mix), *extra)
    trees, gradients = forest(x, thresholds, ordinals, weights, cotangent=to_trees, **options)
    trees = trees.reshape(flat[0], len(mix), flat[2])
    y, d_mix = np.zeros(flat), np.zeros(mix.shape)
    with np.errstate(invalid="ignore"):
        for n, o in np.ndindex(trees.shape[:2]):
            y[n] += mix[o, :, None] * trees[n, o]
            if not np.isnan(trees[n, o]).all():
                d_mix[o] += (g[n] * trees[n, o]).sum(-1)
    return y.reshape(shape), (*gradients, d_mix)


def conv(
    x,
    thresholds,
    ordinals,
    weights,
    size,
    *,
    stride,
    padding,
    dilation,
    kind="tree",
    cotangent=None,
    signed=True,
):
    """The same for a convolution. Each window option has one entry an axis."""
    images, *spatial, channels = x.shape
    outputs, fan_in = weights.shape[:2]
    fan_out = outputs // (channels // fan_in)
    starts = [
        range(-low, n + high - (k - 1) * d, s)
        for n, k, s, (low, high), d in zip(spatial, size, stride, padding, dilation, strict=True)
    ]
    shape = (images, *map(len, starts), outputs, *weights.shape[3:])
    sums = _Sums(x, thresholds, ordinals, weights, kind, shape, cotangent, signed)
    for n, *position in np.ndindex(shape[: x.ndim - 1]):
        corner = np.array([start[i] for start, i in zip(starts, position, strict=True)])
        points = [corner + np.multiply(tap, dilation) for tap in np.ndindex(*size)]
        points = [tuple(p) if ((p >= 0) & (p < spatial)).all() else None for p in points]
        for o, i in np.ndindex(outputs, fan_in):
            channel = o // fan_out * fan_in + i
            sources = [None if p is None else (n, *p, channel) for p in points]
            sums.add((n, *position, o), (o, i), sources)
    return sums.y, sums.gradients
