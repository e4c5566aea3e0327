"""The workloads of each op, and their peers. tables.py lists them."""
