"""That loss with a linear enlargement in front, where nothing else needs the large logits."""

from typing import Any

import jax

from jax_ops._src.resize.api import resize
from jax_ops._src.resized_loss.api import resized_cross_entropy
from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.rule import Found
from jax_ops._src.rewrite.rules.cross_entropy import Source, has_indices, replacement
from jax_ops._src.rewrite.rules.images import Images
from jax_ops._src.rewrite.rules.losses import Loss, losses
from jax_ops._src.rewrite.rules.resize import Resized, resizes
from jax_ops._src.rewrite.term import Term, Values


def find(root: Term) -> Found:
    for loss in losses(root):
        if not isinstance(loss, Loss) or not has_indices(loss) or loss.softcap or loss.temperature:
            continue
        for found in resizes(loss.logits):
            enlarges = found.method == "linear" and all(m < n for m, n in found.sizes)
            if enlarges and not axes.without(axes.flat(*found.new), loss.examples):
                yield replacement(loss, _source(loss, found))


def _source(loss: Loss, found: Resized) -> Source:
    batch = axes.without(loss.examples, axes.flat(*found.new))
    last = found.x.axes[-1] in axes.flat(loss.classes)
    images = Images(batch, loss.classes, -1 if last else 1)

    def logits(values: Values) -> jax.Array:
        array = found.x.read(values, *images.layout(found.old))
        return array.astype("float64") if loss.subject.aval.dtype == "float64" else array

    def op(values: Values, labels: jax.Array, **options: Any) -> jax.Array:
        axis = images.channel_axis
        return resized_cross_entropy(logits(values), labels, channel_axis=axis, **options)

    def first_logit(values: Values, labels: jax.Array) -> tuple[Values, jax.Array]:
        plane = jax.lax.index_in_dim(logits(values), 0, images.channel_axis, keepdims=False)
        return values, resize(plane[:, None], labels.shape[1:], channel_axis=1)[:, 0]

    inputs, examples = [found.x.node], [batch, *found.new]
    return Source("resized_cross_entropy", inputs, examples, op, first_logit, {})
