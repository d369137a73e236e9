"""Stub of `espnow`, for broadcasts only, with the driver's failure modes."""

from . import clock, heaps, protocol
from .core import core
from .network import RadioState

MAX_DATA_LEN = 1470
_ENTRY_BYTES = 14  # the ring's overhead per frame
_PEER_BYTES = 72  # per entry of peers_table
_TICK_US = 10_000
_DEFAULT_RING_BYTES = 2968
_SEND_TIMEOUT_US = 100_000
_ETIMEDOUT = 116
_RACE_PROBABILITY = 0.0002  # of a corrupt read of the ring, on a dual-core chip


class _Driver:
    def __init__(self) -> None:
        self.peers_table: set = set()
        self._is_active = False
        self._ring_bytes = 0
        self._requested_ring_bytes = _DEFAULT_RING_BYTES
        self._peers: set = set()
        self._ring: list = []
        self._capacities: dict = {}
        self._ring_used_bytes = self._sent_count = self._pending_count = self._received_count = self._dropped_count = 0
        core.handlers[protocol.FRAME] = self._on_frame
        core.handlers[protocol.SENT] = self._on_sent

    def config(self, rxbuf: int) -> None:
        if rxbuf >= 65536:
            raise ValueError("rxbuf")
        self._requested_ring_bytes = rxbuf

    def active(self, is_on: bool) -> None:
        if is_on and not RadioState.has_wifi_started:
            raise OSError(-12394, "ESP_ERR_ESPNOW_INTERNAL")
        self._is_active = is_on
        self._ring_bytes = self._requested_ring_bytes
        self._ring_allocation = bytearray(self._ring_bytes * is_on)  # the real ring is on the Python heap
        self._peers.clear()

    def add_peer(self, mac: bytes) -> None:
        if mac in self._peers:
            raise OSError(-12395, "ESP_ERR_ESPNOW_EXIST")
        self._peers.add(mac)

    def stats(self) -> tuple:
        return self._sent_count, self._sent_count, 0, self._received_count, self._dropped_count

    def send(self, mac: bytes, message: bytes, sync: bool = True) -> bool:
        for is_error, code, name in (
            (not self._is_active, -12389, "NOT_INIT"),
            (not 0 < len(message) <= MAX_DATA_LEN, -12390, "ARG"),
            (mac not in self._peers, -12393, "NOT_FOUND"),
            (not RadioState.wifi, -12396, "IF"),
        ):
            if is_error:
                raise OSError(code, "ESP_ERR_ESPNOW_" + name)
        core.charge_firmware_time(protocol.SEND_US)
        core.advance_time(protocol.DRIVER_SEND_US)
        self._sent_count += 1
        if RadioState.txpower > core.config["max_txpower_dbm"]:  # some boards then send nothing, and report no error
            return True
        self._pending_count += sync
        core.send_record(
            protocol.SEND, int(2 * RadioState.txpower) << 8 | RadioState.channel << 1 | sync, bytes(message)
        )
        deadline_us = core.now_us + _SEND_TIMEOUT_US
        while sync and self._pending_count:
            if core.now_us >= deadline_us:
                raise OSError(_ETIMEDOUT)
            core.wait(deadline_us)
        return True

    def _on_sent(self, _time_us: int, _argument: int, _data: bytes) -> None:
        self._pending_count -= 1

    def _on_frame(self, time_us: int, rssi: int, data: bytes) -> None:
        if not self._is_active:
            return
        if self._ring_used_bytes + len(data) - protocol.MAC_BYTES + _ENTRY_BYTES > self._ring_bytes:
            self._dropped_count += 1
            return
        self._ring_used_bytes += len(data) - protocol.MAC_BYTES + _ENTRY_BYTES
        self._received_count += 1
        self._ring.append((data, rssi, (clock.get_uptime_us() - core.now_us + time_us) // 1000 & 0xFFFFFFFF))

    def recvinto(self, entry: list, timeout_ms: int = 300_000) -> int:
        core.poll()
        deadline_us = core.now_us + 1000 * timeout_ms if timeout_ms >= 0 else protocol.FOREVER_US
        while not self._ring and core.now_us < deadline_us:
            core.sleep(_TICK_US)
        if not self._ring:
            return 0
        core.charge_firmware_time(protocol.FRAME_US)
        core.has_progress = True
        data, rssi, time_ms = self._ring.pop(0)
        self._ring_used_bytes -= len(data) - protocol.MAC_BYTES + _ENTRY_BYTES
        is_corrupt = core.config["dual_core"] and core.sample_uniform() < _RACE_PROBABILITY
        if is_corrupt or len(data) - protocol.MAC_BYTES > self._capacities.setdefault(id(entry[1]), len(entry[1])):
            self._ring, self._ring_used_bytes = [], 0
            raise ValueError("ESPNow.recv(): buffer error")
        entry[0], entry[1][:], entry[2], entry[3] = data[:6], data[6:], rssi, time_ms
        # Only the table's size is modelled, because real entries would fragment the heap among the stubs' garbage.
        self.peers_table.add(int.from_bytes(data[3:6], "big") ^ int.from_bytes(data[:3], "big"))
        heaps.PythonHeap.unmodelled_bytes = _PEER_BYTES * len(self.peers_table)
        return len(data) - protocol.MAC_BYTES


_driver = _Driver()


def ESPNow() -> _Driver:
    """Return the driver singleton."""
    return _driver
