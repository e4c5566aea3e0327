"""Darknet's activations and normalisations."""
