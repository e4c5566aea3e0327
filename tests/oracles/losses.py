"""Softmax and cross entropy, one row at a time in float64, with gradients derived by hand."""

import numpy as np


def _log_probabilities(x):
    """Those of a row, and its logsumexp."""
    if np.all(x == -np.inf):
        return x, -np.inf
    shifted = x - x.max()
    log_sum = np.log1p(np.delete(np.exp(shifted), x.argmax()).sum() + np.expm1(shifted.max()))
    return shifted - log_sum, x.max() + log_sum


@np.errstate(all="ignore")
def softmax(x, *, axis=-1, log=False, cotangent):
    x, cotangent = (np.moveaxis(np.asarray(a, np.float64), axis, -1) for a in (x, cotangent))
    y, gradient = np.empty_like(x), np.empty_like(x)
    for row in np.ndindex(x.shape[:-1]):
        masked = x[row] == -np.inf
        log_p, g = _log_probabilities(x[row])[0], np.where(masked, 0, cotangent[row])
        p = np.exp(log_p)
        y[row] = log_p if log else p
        gradient[row] = np.where(masked, 0, g - p * g.sum()) if log else p * (g - p @ g)
    return np.moveaxis(y, -1, axis), (np.moveaxis(gradient, -1, axis),)


def _row(x, p, class_weights, label_smoothing, z_loss, softcap):
    """A row's loss, and its gradients in the logits, the probabilities and the class weights."""
    masked, slope = x == -np.inf, 1
    if softcap:
        slope, x = np.cosh(x / softcap) ** -2.0, np.where(masked, x, softcap * np.tanh(x / softcap))
    log_p, logsumexp = _log_probabilities(x)
    target = (1 - label_smoothing) * p + np.where(masked, 0, label_smoothing / np.sum(~masked))
    t, cost = class_weights * target, np.where(masked, 0, -log_p)
    loss, pull = t @ cost + (np.inf if t[masked].any() else 0), t[~masked].sum()
    if z_loss:
        loss, pull = loss + z_loss * logsumexp**2, pull + 2 * z_loss * logsumexp
    d_x = np.where(masked, 0, (pull * np.exp(log_p) - t) * slope)
    return loss, d_x, (1 - label_smoothing) * class_weights * cost, target * cost


@np.errstate(all="ignore")
def cross_entropy(
    logits,
    labels,
    weights=None,
    class_weights=None,
    *,
    cotangent,
    axis=-1,
    ignore_index=-100,
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    reduction="mean",
    num_classes=None,
):
    """The loss, and the gradients of the floating arguments that were given."""
    x = np.moveaxis(np.array(logits, np.float64), axis, -1)
    rows, classes, indexed = x.shape[:-1], x.shape[-1], labels.dtype.kind in "iu"
    x[..., num_classes or classes :] = -np.inf
    labels = labels if indexed else np.moveaxis(np.asarray(labels, np.float64), axis, -1)
    w = np.ones(rows) if weights is None else np.asarray(weights, np.float64)
    cw = np.ones(classes) if class_weights is None else np.asarray(class_weights, np.float64)

    # Each row's share of the divisor is w * counted.
    counted, spoilt, live = np.ones(rows), np.zeros(rows), {}
    for row in np.ndindex(rows):
        p = labels[row]
        if indexed:
            label, known = int(p), 0 <= int(p) < classes
            if label == ignore_index or not known:
                counted[row] = label != ignore_index and class_weights is None
                spoilt[row] = np.nan if label != ignore_index and w[row] else 0
                continue
            p, counted[row] = np.arange(classes) == label, cw[label]
        found = _row(x[row], p, cw, label_smoothing, z_loss, softcap)
        if w[row] or np.isfinite(found[0]):
            live[row] = found

    total = (w * counted).sum()
    scale = 1 if reduction != "mean" else 1 / total if total else 0
    g = np.broadcast_to(np.asarray(cotangent, np.float64), rows) * scale
    losses, d_w, d_cw = np.zeros(rows), np.zeros(rows), np.zeros(classes)
    d_x, d_p = np.zeros_like(x), np.zeros_like(x)
    for row, (loss, to_x, to_p, to_cw) in live.items():
        losses[row], d_w[row] = w[row] * loss, g[row] * loss
        d_x[row], d_p[row] = g[row] * w[row] * to_x, g[row] * w[row] * to_p
        d_cw += g[row] * w[row] * to_cw
    if reduction == "mean":
        to_total = -np.float64(cotangent) * losses.sum() * scale**2
        d_w += to_total * counted
        for row in np.ndindex(rows):
            if indexed and labels[row] != ignore_index and 0 <= labels[row] < classes:
                d_cw[labels[row]] += to_total * w[row]

    result = losses + spoilt if reduction == "none" else losses.sum() * scale + spoilt.sum()
    gradients = np.moveaxis(d_x, -1, axis), np.moveaxis(d_p, -1, axis), d_w, d_cw
    given = True, not indexed, weights is not None, class_weights is not None
    return result, tuple(d for d, wanted in zip(gradients, given, strict=True) if wanted)


def linear_cross_entropy(hidden, kernel, labels, bias, *, cotangent, **options):
    hidden, kernel, bias = (np.asarray(a, np.float64) for a in (hidden, kernel, bias))
    loss, (d, *_) = cross_entropy(hidden @ kernel + bias, labels, cotangent=cotangent, **options)
    flat = d.reshape(-1, len(bias))
    return loss, (d @ kernel.T, hidden.reshape(-1, len(kernel)).T @ flat, flat.sum(0))
