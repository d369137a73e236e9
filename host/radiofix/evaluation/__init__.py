"""Scores models against ground truth, and plots the results."""
