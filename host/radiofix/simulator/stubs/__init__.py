"""Stubs of the modules that only a board has. They run in each virtual node, on MicroPython or CPython."""
