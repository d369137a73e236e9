"""The board's console, as a stream of bytes."""

import select
import sys


class SerialPort:
    """`ipoll(0)` yields once if at least one byte can be read. `readinto` blocks until its buffer is full."""

    def __init__(self) -> None:
        poller = select.poll()
        poller.register(sys.stdin, select.POLLIN)
        self.ipoll = poller.ipoll
        self.readinto = sys.stdin.buffer.readinto
        self.write = sys.stdout.buffer.write
