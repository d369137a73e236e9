"""The history of the RSSI at which nodes receive each other."""

from collections.abc import Iterable

from .fix_log import FixLog


def add_links(log: FixLog, time_s: float, listener: int, readings: Iterable[tuple[int, int]]) -> None:
    """Add what the node `listener` received, as (sender, RSSI in dBm), to the current transaction."""
    for sender, rssi_dbm in readings:
        log.database.execute("REPLACE INTO links VALUES (?, ?, ?, ?)", (round(time_s), listener, sender, rssi_dbm))


def get_mean_links(log: FixLog, window_s: float) -> dict[tuple[int, int], float]:
    """Return the mean RSSI in dBm by (listener, sender), over the last `window_s` for which there are readings."""
    query = "SELECT listener, sender, avg(rssi_dbm) FROM links WHERE t > (SELECT max(t) FROM links) - ? GROUP BY 1, 2"
    rows = log.query_rows("links", (int, int, float), query, window_s)
    return {(listener, sender): rssi_dbm for listener, sender, rssi_dbm in rows}


def get_anchor_names(log: FixLog) -> dict[int, str]:
    """Return the names of our own anchors, by node number."""
    return dict(log.query_rows("anchors", (int, str), "SELECT number, name FROM anchors WHERE number IS NOT NULL"))
