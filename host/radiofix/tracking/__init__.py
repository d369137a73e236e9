"""Estimates positions from scans, with the generated kernel or with its floating-point reference."""
