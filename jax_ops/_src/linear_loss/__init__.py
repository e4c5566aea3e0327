"""Losses fused with the output layer."""
