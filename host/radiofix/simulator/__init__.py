"""The virtual site: the firmware on desktop MicroPython, joined by a simulated radio medium."""
