"""Requests to nodes that a command passes through the log to the monitor, which holds the gateway's port."""

from collections.abc import Iterable

from .fix_log import FixLog

REQUEST_TIMEOUT_S = 5.0  # a request expires unless its command renews it


def put_request(log: FixLog, node: int, flags: int, now_s: float) -> None:
    """Add or renew the request that `node` be sent the acknowledgement `flags`."""
    log.database.execute("REPLACE INTO requests VALUES (?, ?, ?)", (node, flags, now_s))


def get_requests(log: FixLog, now_s: float) -> dict[int, int]:
    """Return the flags of each request that has not expired at the epoch time `now_s`, by node."""
    query = "SELECT node, flags FROM requests WHERE abs(t - ?) < ?"
    return dict(log.query_rows("requests", (int, int), query, now_s, REQUEST_TIMEOUT_S))


def delete_requests(log: FixLog, nodes: Iterable[int]) -> None:
    """Delete the requests and the offers for `nodes`."""
    for node in nodes:
        log.database.execute("DELETE FROM requests WHERE node = ?", (node,))
        log.database.execute("DELETE FROM offers WHERE node = ?", (node,))


def put_offer(log: FixLog, node: int, encrypted_release: bytes) -> None:
    """Store the release that the monitor is to serve to `node`."""
    log.database.execute("REPLACE INTO offers VALUES (?, ?, 0)", (node, encrypted_release))


def get_offer(log: FixLog, node: int) -> bytes | None:
    """Return the encrypted release that is stored for `node`, or None."""
    rows = list(log.query_rows("offers", (bytes,), "SELECT release FROM offers WHERE node = ?", node))
    return rows[0][0] if rows else None


def set_served_bytes(log: FixLog, node: int, served_bytes: int) -> None:
    """Record how far into its offer `node` has downloaded."""
    log.database.execute("UPDATE offers SET served = ? WHERE node = ?", (served_bytes, node))


def pop_served_bytes(log: FixLog) -> dict[int, int]:
    """Return, by node, the download progress that was recorded since the last call."""
    served_bytes = dict(log.query_rows("offers", (int, int), "SELECT node, served FROM offers WHERE served > 0"))
    for node in served_bytes:
        set_served_bytes(log, node, 0)
    return served_bytes
