"""Home Assistant's Bluetooth scanners as anchors: their packets come from the custom integration."""

import logging
import math
from collections import defaultdict, deque
from statistics import fmean

from radiofix_codegen.model.anchor_ids import normalise_anchor_name

from ...errors import RadiofixError
from ...site import edit_site, load_site
from ...site.entries import SIMULATED_SCANNER_PREFIX, normalize_device_id
from ...site.site import ROOMS_FILE
from ..devices.room_map import RoomMap, read_surveyed_rooms
from ..devices.source import DeviceSource
from ..devices.tracking import DeviceReading, DeviceTracker
from .client import HomeAssistantClient
from .protocol import Layout, Packet
from .site_sync import apply_layout, list_layout_problems

log = logging.getLogger(__name__)
_READING_TIMEOUT_S = 4.0  # a proxy scans for only part of the time, and so misses many advertisements
_MIN_RSSI_DBM = -126  # Home Assistant reports an unknown RSSI as -127
_MAX_WINDOW_PACKETS = 100  # for one device and scanner; when full, the oldest is dropped


class HomeAssistantSource(DeviceSource):
    """Passes the scanners' packets to a DeviceTracker, and keeps site.toml and the tracker's RoomMap up to date.

    A reading is the mean RSSI of a scanner's packets over the last fix interval.
    """

    def __init__(self, client: HomeAssistantClient, devices: DeviceTracker) -> None:
        super().__init__(devices)
        self._client = client
        self._layout: Layout | None = None
        self._logged_problems: list[str] = []
        self._survey_path = self._session.site.get_data_directory(self._session.is_simulated) / ROOMS_FILE
        # The steady time and the RSSI of the recent packets, by device number and anchor.
        self._windows: dict[tuple[int, str], deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_MAX_WINDOW_PACKETS)
        )
        self.reload_site()

    def reload_site(self) -> None:
        """Map scanner ids to the site's anchors, and rebuild the room map."""
        anchors = self._session.site.anchors
        self._anchors = {anchor.scanner: normalise_anchor_name(anchor.name) for anchor in anchors if anchor.scanner}
        self._windows.clear()
        self._load_room_map()
        self._set_layout(self._layout)

    def get_online_until_s(self, anchor: str) -> float:
        """Return the current time if Home Assistant is connected and reports `anchor` as online, else -inf."""
        return self._session.clock.time() if anchor in self._online_anchors else -math.inf

    def poll(self, now_s: float) -> None:
        """Follow the layout and the survey of rooms, and add the new packets.

        Raises as `pop_events` does, and RadiofixError if the scanners are simulated and the site's are real, or the
        reverse.
        """
        if (layout := self._client.layout) is not self._layout:
            self._check_simulation(layout or Layout())
            self._set_layout(layout)
        if self._get_survey_mtime_ns() != self._survey_mtime_ns:
            self._load_room_map()
        for received_s, event in self._client.pop_events():
            for packet in event.readings:
                self._add_packet(packet, received_s - packet.age_s, now_s)
        if layout:
            self._session.source_online_s = now_s
        self._session.health.last_seen_s |= dict.fromkeys(self._online_anchors, now_s)

    def _check_simulation(self, layout: Layout) -> None:
        site = self._session.site
        flags = {scanner.id.startswith(SIMULATED_SCANNER_PREFIX) for scanner in layout.scanners}
        if flags - {site.has_simulated_scanners}:
            raise RadiofixError(
                f"simulated and real scanners must not mix in {site.path}; run `radiofix init` for these"
            )

    def _add_packet(self, packet: Packet, measured_s: float, now_s: float) -> None:
        device = self._devices.devices_by_key.get(normalize_device_id(packet.device_id))
        anchor = self._anchors.get(packet.scanner_id)
        is_valid = _MIN_RSSI_DBM <= packet.rssi_dbm < 0 and abs(now_s - measured_s) < _READING_TIMEOUT_S
        if not (device and anchor and is_valid):
            return
        window = self._windows[device.number, anchor]
        window.append((measured_s, packet.rssi_dbm))
        while window[0][0] <= measured_s - self._session.site.interval_s:
            window.popleft()
        mean_s, mean_dbm = map(fmean, zip(*window, strict=True))
        reading = DeviceReading(round(2 * mean_dbm) / 2, max(now_s - mean_s, 0), _READING_TIMEOUT_S)
        self._devices.add_reading(device, anchor, reading, now_s, {})

    def _set_layout(self, layout: Layout | None) -> None:
        """Record which anchors are online in `layout`, which is None with no connection, and update site.toml."""
        self._layout = layout
        online_ids = {scanner.id for scanner in layout.scanners if scanner.online} if layout else set()
        self._online_anchors = {anchor for scanner_id, anchor in self._anchors.items() if scanner_id in online_ids}
        if not (layout and layout.scanners):
            return
        health = self._session.health
        health.offline_anchors = (health.offline_anchors | set(self._anchors.values())) - self._online_anchors
        problems = list_layout_problems(layout)
        try:
            # A copy is edited, so that the monitor reloads the file and notifies every part that uses the site.
            with edit_site(load_site(self._session.site.path)) as document:
                apply_layout(document, layout, self._session.clock.wall_time())
        except (RadiofixError, OSError) as error:
            problems.append(f"The site does not follow Home Assistant: {error}")
        for problem in problems:
            if problem not in self._logged_problems:
                log.warning("%s", problem)
        self._logged_problems = problems

    def _get_survey_mtime_ns(self) -> int:
        return self._survey_path.stat().st_mtime_ns if self._survey_path.exists() else 0

    def _load_room_map(self) -> None:
        site = self._session.site
        self._survey_mtime_ns = self._get_survey_mtime_ns()
        try:
            surveyed = read_surveyed_rooms(self._survey_path, site) if self._survey_mtime_ns else {}
        except RadiofixError as error:
            log.warning("Rooms come from the areas alone: %s", error)
            surveyed = {}
        self._devices.room_map = RoomMap(site, surveyed)
