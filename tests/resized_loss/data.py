import jax_ops


def resized_cross_entropy(logits, labels, weights=None, class_weights=None, **options):
    """With every array positional, as the oracle takes them."""
    return jax_ops.resized_cross_entropy(
        logits, labels, weights=weights, class_weights=class_weights, **options
    )
