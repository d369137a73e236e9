"""The discrete-event clock and the radio channel: carrier sense, airtime, fading, loss and collisions."""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..site import Site
from .building_model import (
    BOARD_GAIN_STD_DB,
    DRIFT_STD_DB,
    DRIFT_TIME_CONSTANT_S,
    FADING_STD_DB,
    REFERENCE_TXPOWER_DBM,
    SENSITIVITY_DBM,
    BuildingModel,
    Position,
    Trajectory,
)
from .stubs import protocol

FRAME_LOSS_PROBABILITY = 0.02
BLE_GAIN_DB = -10.0  # relative to Wi-Fi at 20 dBm
_CAPTURE_THRESHOLD_DB = 10.0  # a frame survives a collision if it is this much stronger than each interferer
_CARRIER_SENSE_DBM = -90.0
# 802.11b at 1 Mbit/s.
_DIFS_US = 50
_SLOT_US = 20
_BACKOFF_SLOTS = 32
_PREAMBLE_US = 192
_FRAME_OVERHEAD_BYTES = 43  # of an ESP-NOW action frame
_MAX_PAYLOAD_BYTES = 1470
_MAX_ADVERTISING_DELAY_US = 10_000  # BLE adds a random delay to each advertising interval
_LINK_UPDATE_INTERVAL_US = 100_000  # positions and drifts are recomputed at most this often


def get_radio_gain_db(site: Site) -> float:
    """Return the offset of the site's anchor transmissions from the building model's reference power."""
    return {"espnow": site.txpower_dbm - REFERENCE_TXPOWER_DBM, "ble": BLE_GAIN_DB}.get(site.radio, 0)


def compute_airtime_us(payload_bytes: int) -> int:
    """Return the duration of an ESP-NOW frame."""
    return _PREAMBLE_US + 8 * (_FRAME_OVERHEAD_BYTES + payload_bytes)


class Transceiver:
    """A radio on the medium. The base class only transmits, and models a third-party device."""

    def __init__(self, medium: Medium, position: Position | Trajectory, mac: bytes | None = None) -> None:
        self.medium = medium
        self.index = len(medium.transceivers)
        self.mac = mac or b"\x02\x52\x46\x00" + self.index.to_bytes(2, "big")
        self.queue: deque[Transmission] = deque()
        self.channel = self.tuned_us = self.advertisement_generation = 0
        # The board's gain offset, for transmission and reception.
        self.gain_db = 0.0 if medium.is_static else medium.random.gauss(0, BOARD_GAIN_STD_DB)
        medium.transceivers.append(self)
        self.set_position(position)

    def set_position(self, position: Position | Trajectory) -> None:
        """Set a fixed position or a trajectory."""
        self.trajectory: Trajectory = position if callable(position) else lambda _: position
        self.is_moving = callable(position)
        self.position_updated_us = -protocol.FOREVER_US
        self.medium.update_position(self, force=True)

    def set_relative_height(self, height_m: float) -> None:
        """Set how far it is above the tags, which is 0 at first."""
        self.medium.relative_heights_m[self.index] = height_m
        self.medium.update_position(self, force=True)

    def receive(self, kind: int, argument: int, data: bytes) -> None:
        """Handle a record of `stubs.protocol`. The base class ignores it."""

    def record_transmission(self, duration_us: int) -> None:
        """Handle the start of one of this transceiver's transmissions. The base class ignores it."""


@dataclass
class Transmission:
    """One ESP-NOW frame. The medium sets `start_us` and `end_us` when it goes on the channel."""

    sender: Transceiver
    data: bytes
    channel: int
    gain_db: float = 0.0
    needs_confirmation: bool = False
    start_us: int = 0
    end_us: int = 0


class Medium:
    """The event queue and the radio channel of a virtual site. It implements the gateway's clock interface.

    `is_static` disables multipath, drift and board gain offsets, for runs that do not measure accuracy.
    """

    def __init__(self, building: BuildingModel, seed: int, is_static: bool = False) -> None:
        self.building = building
        self.random = random.Random(seed)
        self.is_static = is_static
        self._drifts: dict[tuple[int, int], tuple[int, float]] = {}
        self.now_us = self.busy_us = 0
        self.loss_probability = FRAME_LOSS_PROBABILITY
        self.wall_offset_s = 0.0
        self.transceivers: list[Transceiver] = []
        self.access_points: list[Transceiver] = []
        self.listeners: dict[int, Transceiver] = {}
        self.sniffers: list[Callable[[Transmission], None]] = []
        self._events: list[tuple[int, int, Callable[..., None], tuple[Any, ...]]] = []
        self._event_counter = itertools.count()
        self._recent_transmissions: list[Transmission] = []
        self._positions = np.zeros((0, 3))
        self.relative_heights_m = np.zeros(0)
        self._link_rssi_dbm = np.zeros((0, 0))

    def time(self) -> float:
        """Return the virtual time in seconds."""
        return self.now_us / 1e6

    def wall_time(self) -> float:
        """Return the virtual wall-clock time in seconds."""
        return self.time() + self.wall_offset_s

    def sleep(self, seconds: float, /) -> None:
        """Advance the virtual time by `seconds`."""
        self.run_until(self.now_us + round(seconds * 1e6))

    def schedule_at(self, time_us: int, callback: Callable[..., None], *arguments: Any) -> None:
        """Schedule `callback(*arguments)`. Events with the same `time_us` run in the order of scheduling."""
        heapq.heappush(self._events, (time_us, next(self._event_counter), callback, arguments))

    def run_until(self, time_us: int) -> None:
        """Run every event up to `time_us`, and advance the clock to it."""
        events = self._events
        while events and events[0][0] <= time_us:
            event_us, _, callback, arguments = heapq.heappop(events)
            self.now_us = max(self.now_us, event_us)
            callback(*arguments)
        self.now_us = max(self.now_us, time_us)

    def update_position(self, transceiver: Transceiver, force: bool = False) -> None:
        """Recompute the links of `transceiver`, if `force` is true or it moves and they are out of date."""
        is_stale = transceiver.is_moving and self.now_us - transceiver.position_updated_us > _LINK_UPDATE_INTERVAL_US
        if not (force or is_stale):
            return
        index = transceiver.index
        if index == len(self._positions):
            self._positions = np.pad(self._positions, ((0, 1), (0, 0)))
            self.relative_heights_m = np.pad(self.relative_heights_m, (0, 1))
            self._link_rssi_dbm = np.pad(self._link_rssi_dbm, (0, 1))
        transceiver.position_updated_us = self.now_us
        self._positions[index] = transceiver.trajectory(self.now_us / 1e6)
        height_differences_m = self.relative_heights_m - self.relative_heights_m[index]
        rssi_dbm = self.building.compute_mean_rssi_dbm(self._positions[index], self._positions, height_differences_m)
        if not self.is_static:
            rssi_dbm += self.building.compute_multipath_db(self._positions[index], self._positions)
        self._link_rssi_dbm[index] = self._link_rssi_dbm[:, index] = rssi_dbm

    def set_channel(self, transceiver: Transceiver, channel: int) -> None:
        """Tune the receiver to `channel`; 0 turns it off."""
        if channel != transceiver.channel:
            transceiver.channel, transceiver.tuned_us = channel, self.now_us
            self.listeners.pop(transceiver.index, None)
            if channel:
                self.listeners[transceiver.index] = transceiver

    def _get_link_rssi_dbm(self, sender: Transceiver, listener: Transceiver) -> float:
        return float(self._link_rssi_dbm.item(sender.index, listener.index)) + sender.gain_db + listener.gain_db

    def _sample_drift_db(self, sender: Transceiver, listener: Transceiver) -> float:
        """Advance the link's Ornstein-Uhlenbeck drift to the current time, and return it."""
        link = min(sender.index, listener.index), max(sender.index, listener.index)
        previous_us, drift_db = self._drifts.get(link, (-protocol.FOREVER_US, 0.0))
        if self.now_us - previous_us > _LINK_UPDATE_INTERVAL_US:
            correlation = math.exp((previous_us - self.now_us) / 1e6 / DRIFT_TIME_CONSTANT_S)
            drift_db = self.random.gauss(correlation * drift_db, DRIFT_STD_DB * (1 - correlation**2) ** 0.5)
            self._drifts[link] = self.now_us, drift_db
        return drift_db

    def _sample_rssi_dbm(self, sender: Transceiver, listener: Transceiver, gain_db: float) -> int | None:
        """Return the RSSI of one frame, or None if it is lost or below the sensitivity."""
        self.update_position(listener)
        gain_db += 0 if self.is_static else self._sample_drift_db(sender, listener)
        rssi_dbm = self.random.gauss(self._get_link_rssi_dbm(sender, listener) + gain_db, FADING_STD_DB)
        return round(rssi_dbm) if rssi_dbm > SENSITIVITY_DBM and self.random.random() >= self.loss_probability else None

    def send(self, transmission: Transmission) -> None:
        """Queue `transmission` at its sender, for CSMA with random backoff."""
        transmission.sender.queue.append(transmission)
        if len(transmission.sender.queue) == 1:
            self._schedule_backoff(transmission, self.now_us)

    def _schedule_backoff(self, transmission: Transmission, idle_us: int) -> None:
        self.schedule_at(
            idle_us + _DIFS_US + _SLOT_US * self.random.randrange(_BACKOFF_SLOTS),
            self._attempt_transmission,
            transmission,
        )

    def _attempt_transmission(self, transmission: Transmission) -> None:
        self.update_position(transmission.sender)
        self._recent_transmissions = [
            other
            for other in self._recent_transmissions
            if other.end_us > self.now_us - compute_airtime_us(_MAX_PAYLOAD_BYTES)
        ]
        for other in self._recent_transmissions:  # a frame that began within this slot cannot be sensed yet
            is_in_progress = (
                other.start_us + _SLOT_US <= self.now_us < other.end_us and other.channel == transmission.channel
            )
            if (
                is_in_progress
                and self._get_link_rssi_dbm(other.sender, transmission.sender) + other.gain_db > _CARRIER_SENSE_DBM
            ):
                self._schedule_backoff(transmission, other.end_us)
                return
        transmission.start_us, transmission.end_us = (
            self.now_us,
            self.now_us + compute_airtime_us(len(transmission.data)),
        )
        self.busy_us += transmission.end_us - transmission.start_us
        transmission.sender.record_transmission(transmission.end_us - transmission.start_us)
        self._recent_transmissions.append(transmission)
        self.schedule_at(transmission.end_us, self._deliver_frame, transmission)

    def _deliver_frame(self, transmission: Transmission) -> None:
        sender = transmission.sender
        interferers = [
            other
            for other in self._recent_transmissions
            if other.end_us > transmission.start_us and other.channel == transmission.channel
        ]
        interferers.remove(transmission)
        for listener in self.listeners.values():
            if (
                listener is sender
                or listener.channel != transmission.channel
                or listener.tuned_us > transmission.start_us
            ):
                continue
            rssi_dbm = self._sample_rssi_dbm(sender, listener, transmission.gain_db)
            if rssi_dbm is not None and not any(
                other.sender is listener
                or self._get_link_rssi_dbm(other.sender, listener) + other.gain_db > rssi_dbm - _CAPTURE_THRESHOLD_DB
                for other in interferers
            ):
                listener.receive(protocol.FRAME, rssi_dbm, sender.mac + transmission.data)
        for sniffer in self.sniffers:
            sniffer(transmission)
        if transmission.needs_confirmation:
            sender.receive(protocol.SENT, 0, b"")
        sender.queue.popleft()
        if sender.queue:
            self._schedule_backoff(sender.queue[0], self.now_us)

    def set_advertisement(self, sender: Transceiver, interval_us: int, data: bytes) -> None:
        """Replace the sender's BLE advertisement. An `interval_us` of 0 stops advertising."""
        sender.advertisement_generation += 1
        if interval_us:
            self._send_advertisement(sender, sender.advertisement_generation, interval_us, data)

    def _send_advertisement(self, sender: Transceiver, generation: int, interval_us: int, data: bytes) -> None:
        if generation == sender.advertisement_generation:
            for listener in self.listeners.values():
                if (
                    listener.channel == protocol.BLE_CHANNEL
                    and (rssi_dbm := self._sample_rssi_dbm(sender, listener, BLE_GAIN_DB)) is not None
                ):
                    listener.receive(protocol.ADVERTISEMENT, rssi_dbm, sender.mac + data)
            self.schedule_at(
                self.now_us + interval_us + self.random.randrange(_MAX_ADVERTISING_DELAY_US),
                self._send_advertisement,
                sender,
                generation,
                interval_us,
                data,
            )

    def scan_access_points(self, listener: Transceiver) -> None:
        """Report each detected Wi-Fi access point to `listener`."""
        for access_point in self.access_points:
            if (rssi_dbm := self._sample_rssi_dbm(access_point, listener, 0.0)) is not None:
                listener.receive(protocol.ACCESS_POINT, rssi_dbm, access_point.mac)
