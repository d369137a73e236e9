"""Predefined sites and simulation runs, for the demo, the battery estimate and the benchmarks."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from radiofix_codegen.layouts.radio_map import MAX_ANCHORS
from radiofix_codegen.model.model_types import Array, Model
from radiofix_node.protocol import frame_fields, messages
from radiofix_node.protocol.frame_encryption import FrameCodec

from ..gateway.reports import decode_report
from ..gateway.session import GatewaySession
from ..log.fix_log import LOG_FILE, FixLog
from ..log.records import Fix
from ..site import FIRST_TAG_NUMBER, Anchor, Floor, Site, Tag, Zone
from ..site.memory_budget import BLE_TABLE_BYTES
from ..training.pipeline import train_quietly
from .medium import Transmission
from .stubs.on_cpython import aes
from .virtual_site import VirtualSite

KEY = bytes(range(32))  # these sites exist only in memory
STARTUP_S = 7.0  # for boards to boot and find their routes
_OFFICE_TXPOWER_DBM = 20  # the power of the demo and the benchmarks
_REFERENCE_POINTS_PER_FLOOR = 112
_LARGE_SITE_POINTS_PER_ANCHOR = 4
_MIN_SURVEY_GRID_STEPS = 14  # across the site
_ROOMS = {  # x0, y0, x1 and y1 in metres
    "Office": (0, 0, 8, 6),
    "Meeting room": (8, 0, 15, 6),
    "Kitchen": (15, 0, 24, 6),
    "Corridor": (0, 6, 24, 8.5),
    "Workshop": (0, 8.5, 13, 14),
    "Store": (13, 8.5, 24, 14),
}
_ANCHOR_POSITIONS_M = [(1, 1), (23, 13), (23, 1), (1, 13), (11.5, 1), (11.5, 13), (6, 7), (18, 7)]


def create_office_site(anchor_count: int = 8, tag_count: int = 1, **settings: Any) -> Site:
    """Return a 24 m by 14 m office. A BLE or Wi-Fi site gets one more anchor, as its ESP-NOW gateway."""
    random_positions = np.random.default_rng(0).uniform((0.5, 0.5), (23.5, 13.5), (anchor_count, 2)).round(1).tolist()
    positions = [*_ANCHOR_POSITIONS_M, *random_positions][:anchor_count]
    if settings.get("radio") == "wifi":
        anchors = [Anchor(name=f"02:00:00:00:00:{i:02x}", x=x, y=y) for i, (x, y) in enumerate(positions)]
    else:
        anchors = [Anchor(name=f"a{i}", number=i, x=x, y=y) for i, (x, y) in enumerate(positions, 1)]
    if settings.get("radio", "espnow") != "espnow":
        anchors.append(
            Anchor(name="gateway", number=1 + sum(bool(anchor.number) for anchor in anchors), x=12, y=7, relay=True)
        )
    return Site(
        name="Demo office",
        floors=[Floor(name="Ground floor")],
        anchors=anchors,
        zones=[
            Zone(name=name, polygon=[(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
            for name, (x0, y0, x1, y1) in _ROOMS.items()
        ],
        tags=[Tag(name=f"tag{i + 1}", number=FIRST_TAG_NUMBER + i) for i in range(tag_count)],
        **{"txpower_dbm": _OFFICE_TXPOWER_DBM} | settings,
    )


def train_site_model(virtual: VirtualSite) -> Model:
    """Train a model on a synthetic survey of the virtual site."""
    site = virtual.site
    point_count = _REFERENCE_POINTS_PER_FLOOR
    if len(site.anchors) > MAX_ANCHORS + 1:  # a BLE or Wi-Fi site has one more, as its gateway
        point_count = _LARGE_SITE_POINTS_PER_ANCHOR * len(site.anchors)
    step_m = min(
        (site.compute_floor_area(site.floor_numbers[0]).area / point_count) ** 0.5,
        site.extent_m / _MIN_SURVEY_GRID_STEPS,
    )
    table_bytes = BLE_TABLE_BYTES if site.radio == "ble" else None
    return train_quietly(virtual.synthesize_survey(step_m), site.get_measured_anchors(), max_table_bytes=table_bytes)


@contextmanager
def open_session(virtual: VirtualSite, port: str, log_path: Path | None = None) -> Iterator[GatewaySession]:
    """Yield a gateway session on `port`. With no `log_path`, its log is temporary."""
    with (
        tempfile.TemporaryDirectory() as directory,
        FixLog(log_path or Path(directory, LOG_FILE)) as log,
        GatewaySession(virtual.site, log, [port]) as session,
    ):
        yield session


def collect_fixes(session: GatewaySession, duration_s: float) -> list[Fix]:
    """Run `session` for `duration_s`, and return the fixes that arrived."""
    end_s = session.clock.time() + duration_s
    fixes = []
    while session.clock.time() < end_s:
        fixes += session.step()
    return fixes


class FixSniffer:
    """Decrypts every frame on the medium, and records the keys of the fixes that tags sent, received or not."""

    def __init__(self, virtual: VirtualSite) -> None:
        self.fix_keys: set[tuple[int, int, int]] = set()
        self._codec = FrameCodec(virtual.key, aes)
        virtual.medium.sniffers.append(self._inspect_frame)

    def _inspect_frame(self, transmission: Transmission) -> None:
        frame = bytearray(transmission.data)
        size = len(frame) - messages.BODY_OFFSET
        is_valid = frame_fields.has_valid_header(frame, self._codec.site_id, size)
        if is_valid and frame[messages.KIND_OFFSET] in (messages.PING, messages.REPORT):
            message = b"" if self._codec.apply_ccm(frame, 1) else bytes(frame[messages.MESSAGE_OFFSET :])
            if message[:1] == bytes([messages.FIXES]):
                node = frame_fields.read_sender(frame)
                self.fix_keys |= {fix.key for fix in decode_report(message, node, 0, 0, {})[2]}


@dataclass(frozen=True)
class TrackingResult:
    """Fixes in time order, with the simulator's true positions (fix, 2) and the errors (fix,)."""

    fixes: list[Fix]
    true_positions_m: Array
    errors_m: Array

    @staticmethod
    def from_fixes(virtual: VirtualSite, fixes: list[Fix]) -> TrackingResult:
        """Compare those `fixes` that have a position with their tags' true trajectories."""
        located_fixes = sorted((fix for fix in fixes if fix.x is not None), key=lambda fix: fix.t)
        true_positions_m = np.array([virtual.boards[fix.tag].trajectory(fix.t)[:2] for fix in located_fixes]).reshape(
            -1, 2
        )
        estimates_m = np.array([(fix.x, fix.y) for fix in located_fixes]).reshape(-1, 2)
        return TrackingResult(located_fixes, true_positions_m, np.linalg.norm(estimates_m - true_positions_m, axis=1))
