"""Run the command line with `python -m radiofix`."""

from .cli import main

main()
