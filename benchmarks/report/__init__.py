"""Keeps the recorded results, and writes the pages from them. It needs no GPU."""
