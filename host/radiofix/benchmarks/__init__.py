"""Measures the instructions, time and memory of a fix, for a model and for baseline implementations."""
