"""Whole models, with the layers of Flax and with those of the library."""
