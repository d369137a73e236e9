"""The main program on desktop MicroPython: feeds recorded scans to the firmware's tracker."""

from radiofix_node.positioning.kernel_runner import Kernel
from radiofix_node.positioning.model_table import read_table
from radiofix_node.positioning.replay import replay_scans

with open("scans", "rb") as scans, open("fixes", "wb") as fixes:
    replay_scans(Kernel(read_table("model.bin"), __import__("kernel")), scans, fixes)
