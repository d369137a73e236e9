"""Runs a program over a batch of scans: under CPython, on MicroPython, or as a chip's machine code."""
