"""A radio session for a command that runs beside `monitor`: it sends requests and receives fixes through the log."""

from dataclasses import replace

from ..log import requests
from ..log.fix_log import FixLog
from ..log.records import Fix
from ..site import Site
from .clock import HOST_CLOCK, Clock
from .release_server import make_offer_cipher
from .session import COMMIT_INTERVAL_S, RadioSession

_MAX_FIX_AGE_S = 15.0  # an older fix is from a backlog, and of no use to an interactive command


class LogClient(RadioSession):
    """A client of the running monitor. Leaving its `with` block withdraws its requests."""

    def __init__(self, site: Site, log: FixLog, clock: Clock = HOST_CLOCK) -> None:
        super().__init__(site, log, clock)
        self._stored_offers: dict[int, bytes] = {}
        self._requested_nodes: set[int] = set()
        self._seen_keys = {fix.key for fix in log.read_fixes(clock.wall_time() - _MAX_FIX_AGE_S, scans=False)}

    def __exit__(self, *_: object) -> None:
        requests.delete_requests(self.log, self._requested_nodes)
        self.log.commit()

    @property
    def is_connected(self) -> bool:
        """Whether a monitor is running, and has a gateway."""
        return self.health.is_monitor_running and self.health.connected_since_s is not None

    def step(self) -> list[Fix]:
        """Renew the requests, wait for the monitor's next commit, and return the fixes that are new."""
        wall_s = self.clock.wall_time()
        self._requested_nodes |= self.request_flags.keys()
        for node in self._requested_nodes:
            requests.put_request(self.log, node, self.request_flags.get(node, 0), wall_s)
        for node, offer in self.releases.offers.items():
            if self._stored_offers.get(node) is not offer:
                requests.put_offer(self.log, node, make_offer_cipher(self.site).encrypt(offer))
        self._stored_offers = dict(self.releases.offers)
        self.releases.served_bytes |= requests.pop_served_bytes(self.log)
        self.log.commit()
        self.clock.sleep(COMMIT_INTERVAL_S)
        self.health.load()
        recent_fixes = list(self.log.read_fixes(wall_s - _MAX_FIX_AGE_S))
        skew_s = self.clock.wall_time() - self.clock.time()
        new_fixes = [replace(fix, skew_s=skew_s) for fix in recent_fixes if fix.key not in self._seen_keys]
        self._seen_keys = {fix.key for fix in recent_fixes}
        return new_fixes
