"""Reads standard input on a thread, so that the main thread keeps serving the serial ports."""

import os
import queue
import sys
import threading


def start_stdin_reader() -> queue.Queue[str | None]:
    """Start a daemon thread that puts each stripped line of standard input, then None, in the returned queue.

    The queue holds one line, and the thread blocks while it is full.
    """
    lines: queue.Queue[str | None] = queue.Queue(1)
    # Unbuffered, because a thread that is blocked in a buffered stream aborts the interpreter at exit.
    buffer = getattr(sys.stdin, "buffer", sys.stdin)
    stream = getattr(buffer, "raw", sys.stdin)

    def read_lines() -> None:
        while line := stream.readline():
            lines.put(os.fsdecode(line).strip())
        lines.put(None)

    threading.Thread(target=read_lines, daemon=True).start()
    return lines
