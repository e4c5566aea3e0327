"""Batch and group norm, with the residual and the activation that follow them."""
