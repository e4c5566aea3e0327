"""Compiles, checks and times workloads. It knows no op."""
