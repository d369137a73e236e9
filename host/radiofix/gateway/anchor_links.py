"""Tracks the RSSI between anchors, and detects an anchor whose position or gain has changed."""

from collections import defaultdict
from statistics import fmean, median

from ..log.fix_log import FixLog
from ..log.links import add_links

_BASELINE_REPORT_COUNT = 6  # a link's first reports, whose mean is its reference
_RECENT_REPORT_COUNT = 3  # its last reports, whose mean is compared with the reference
_CHANGE_THRESHOLD_DB = 5.0  # a smaller difference counts as fading
_MIN_CHANGED_LINKS = 2  # a single link does not show which of its ends has changed
_MIN_CHANGED_FRACTION = 1 / 3  # of an anchor's links
_MAX_GAIN_DEVIATION_DB = 2.5  # a change of gain shifts every link by the same amount, within this
_LOG_INTERVAL_S = 600  # between a listener's rows in the `links` table
# By "LISTENER SENDER": the "first" and the "latest" RSSI values in dBm. The log stores it in this form.
LinkRssi = dict[str, dict[str, list[int]]]


def _describe_change(changes_db: list[float]) -> str:
    """Return the likely cause of the changes in one anchor's links. Uniform changes may be a gain offset."""
    median_db = median(changes_db)
    median_deviation_db = median(abs(change_db - median_db) for change_db in changes_db)
    has_one_sign = max(changes_db) * min(changes_db) > 0
    if has_one_sign and median_deviation_db < _MAX_GAIN_DEVIATION_DB < min(map(abs, changes_db)):
        return f"was moved, or is {abs(median_db):.0f} dB {'louder' if median_db > 0 else 'weaker'}"
    return "was moved"


def _has_changed(changes_db: list[float]) -> bool:
    changed_count = sum(abs(change_db) > _CHANGE_THRESHOLD_DB for change_db in changes_db)
    return changed_count >= max(_MIN_CHANGED_LINKS, _MIN_CHANGED_FRACTION * len(changes_db))


class AnchorLinks:
    """The baseline and the recent RSSI of each directed link between anchors."""

    def __init__(self, log: FixLog, rssi_by_link: LinkRssi) -> None:
        self._log = log
        self.rssi_by_link = rssi_by_link
        self._logged_s: dict[int, float] = {}  # by listener

    def add_report(self, listener: int, readings: list[tuple[int, int]], wall_s: float) -> None:
        """Add the (sender, RSSI in dBm) pairs that the node `listener` reported at the epoch time `wall_s`."""
        for sender, rssi_dbm in readings:
            link = self.rssi_by_link.setdefault(f"{listener} {sender}", {"first": [], "latest": []})
            if len(link["first"]) < _BASELINE_REPORT_COUNT:
                link["first"].append(rssi_dbm)
            else:
                link["latest"] = [*link["latest"], rssi_dbm][-_RECENT_REPORT_COUNT:]
        if readings and abs(wall_s - self._logged_s.get(listener, -_LOG_INTERVAL_S)) >= _LOG_INTERVAL_S:
            self._logged_s[listener] = wall_s
            add_links(self._log, wall_s, listener, readings)

    def _compute_link_changes_db(self) -> dict[int, dict[int, float]]:
        """Return recent minus baseline RSSI by node and neighbour, averaged over the link's two directions."""
        samples_db: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for key, link in self.rssi_by_link.items():
            if len(link["latest"]) == _RECENT_REPORT_COUNT:
                listener, sender = map(int, key.split())
                change_db = fmean(link["latest"]) - fmean(link["first"])
                samples_db[listener][sender].append(change_db)
                samples_db[sender][listener].append(change_db)
        return {
            node: {neighbour: fmean(values_db) for neighbour, values_db in links.items()}
            for node, links in samples_db.items()
        }

    def detect_changes(self) -> dict[int, str]:
        """Return a description of each anchor that has changed, by node number.

        A changed anchor alters most of its links, but only one link of each neighbour. The search is greedy: the
        anchor with the largest sum of squared changes is reported, its links are removed, and the test is repeated.
        """
        link_changes_db = self._compute_link_changes_db()
        descriptions: dict[int, str] = {}
        while True:
            remaining_db = {
                node: [change_db for neighbour, change_db in links.items() if neighbour not in descriptions]
                for node, links in link_changes_db.items()
                if node not in descriptions
            }
            changed_nodes = [node for node, changes_db in remaining_db.items() if _has_changed(changes_db)]
            if not changed_nodes:
                return descriptions
            worst_node = max(changed_nodes, key=lambda node: sum(change_db**2 for change_db in remaining_db[node]))
            descriptions[worst_node] = _describe_change(remaining_db[worst_node])
