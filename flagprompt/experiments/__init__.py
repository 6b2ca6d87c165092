"""Grids of runs, and their reports."""
