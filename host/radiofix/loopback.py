"""Chooses TCP ports on the loopback interface."""

import socket

LOOPBACK_HOST = "127.0.0.1"


def choose_port(preferred_port: int) -> int:
    """Return `preferred_port` if a server can bind it on LOOPBACK_HOST, or else 0, which binds any free port."""
    try:
        socket.create_server((LOOPBACK_HOST, preferred_port)).close()
    except OSError:
        return 0
    return preferred_port
