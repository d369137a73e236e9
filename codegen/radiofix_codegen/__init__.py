"""Compiles a floating-point model to an integer table and a Viper kernel, and runs that code in emulators."""

from pathlib import Path

import radiofix_node

FIRMWARE_DIRECTORY = Path(radiofix_node.__file__).parent
