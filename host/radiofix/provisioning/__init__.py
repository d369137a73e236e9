"""Installs MicroPython, the firmware, settings and models on boards."""
