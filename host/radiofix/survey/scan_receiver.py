"""Receives the scans of the tags that are being carried, and detects when one times out."""

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_node.protocol import messages

from ..gateway.session import RadioSession
from ..log.records import Fix

SCAN_TIMEOUT_S = 5.0  # 20 scans at the survey rate; after longer, the user may be at another position
_MAX_INTERVAL_S = 30.0  # caps the timeout of a slow tag, so that a failure is reported within about a minute
_UNKNOWN_INTERVAL_S = 15.0  # assumed for a tag that has not reported yet


class ScanReceiver:
    """Holds the newest fix with a scan of each tag. Times are in seconds, by the session's steady clock."""

    def __init__(self, session: RadioSession) -> None:
        self.session = session
        self.latest_fixes: dict[int, Fix] = {}
        self.last_poll_s = session.clock.time()
        self._anchor_names = {normalise_anchor_name(anchor.name): anchor.name for anchor in session.site.anchors}

    def poll(self) -> list[Fix]:
        """Receive for 0.25 s, and return the new fixes. Those from a backlog keep their original timestamps."""
        fixes = self.session.step()
        self.last_poll_s = self.session.clock.time()
        for fix in fixes:
            if fix.scan and fix.steady_s >= self.latest_fixes.get(fix.node, fix).steady_s:
                self.latest_fixes[fix.node] = fix
        return fixes

    def get_timeout_s(self, node: int | None, is_at_survey_rate: bool = True) -> float:
        """Return the time without a scan after which `node` has timed out.

        A tag takes up to two of its intervals to switch to the survey rate, and a third-party device never does.
        """
        if is_at_survey_rate and node and node <= messages.MAX_NODE:
            return SCAN_TIMEOUT_S
        fix = self.latest_fixes.get(node or 0)
        return SCAN_TIMEOUT_S + 2 * min(fix.next_s if fix else _UNKNOWN_INTERVAL_S, _MAX_INTERVAL_S)

    def get_age_s(self, node: int | None) -> float | None:
        """Return the age of the newest scan of `node` at the last poll, or None if it has sent none."""
        fix = self.latest_fixes.get(node or 0)
        return max(self.last_poll_s - fix.steady_s, 0.0) if fix else None

    def is_live(self, node: int | None) -> bool:
        """Return whether the newest scan of `node` is within its timeout."""
        age_s = self.get_age_s(node)
        return age_s is not None and age_s < self.get_timeout_s(node)

    def get_rssi_by_anchor(self, node: int | None) -> dict[str, float]:
        """Return the RSSI in dBm by anchor name, strongest first. It is empty unless `node` is live."""
        scan = self.latest_fixes[node].scan if node and self.is_live(node) else {}
        return {self._anchor_names.get(name, name): scan[name] for name in sorted(scan, key=lambda name: -scan[name])}

    def describe_inactive_device(self) -> str:
        """Return the cause of missing scans: "the gateway" if it is disconnected, and otherwise "the tag"."""
        return "the tag" if self.session.is_connected else "the gateway"
