"""Finds serial ports, opens them without resetting the board, and reconnects after a board is unplugged."""

import contextlib
import errno
import logging
import os
import time
from collections import deque
from pathlib import Path

import serial
from serial.tools import list_ports
from serial.tools.list_ports_common import ListPortInfo

from radiofix_node.protocol import serial_framing

from ..errors import RadiofixError
from ..site import Site
from .clock import HOST_CLOCK, Clock

log = logging.getLogger(__name__)
BAUD_RATE = 115_200
SIMULATOR_LOCK_FILE = ".lock"  # in the directory of a virtual site's ports
ESPRESSIF_VENDOR_ID = 0x303A
_SILICON_LABS_VENDOR_ID = 0x10C4
_WCH_VENDOR_ID = 0x1A86
_FTDI_VENDOR_ID = 0x0403
_VENDOR_IDS = (ESPRESSIF_VENDOR_ID, _SILICON_LABS_VENDOR_ID, _WCH_VENDOR_ID, _FTDI_VENDOR_ID)
_S3_NATIVE_USB_ID = ESPRESSIF_VENDOR_ID, 0x4001  # its control lines do not reset the chip
_MAX_LINE_BYTES = 2000  # longer than any line that a node sends
_READ_BYTES = 8192  # per poll; 0.7 s of data at BAUD_RATE
_MIN_BACKLOG_READ_BYTES = 512  # a shorter read has emptied the input buffer; a tty returns at most 4 KB per read
MAX_READ_DELAY_S = 2.0  # a message that may have been buffered for longer has no usable arrival time
_WRITE_TIMEOUT_S = 5
_RESET_PULSE_S = 0.1
_RECEIPT = b""  # the message with which a node confirms each line
_RECEIPT_TIMEOUT_S = 0.5  # then the next line is sent regardless
_RECONNECT_INTERVAL_S = 0.5
_MAX_QUEUED_MESSAGES = 256  # on overflow, the oldest message is dropped


class PortBusyError(RadiofixError):
    """Another program has the serial port open."""


def _get_port_info(name: str) -> ListPortInfo | None:
    return next((info for info in list_ports.comports() if info.device == name), None)


def list_attached_ports() -> dict[str, str]:
    """Return the description of each serial port whose USB vendor is used on ESP32 boards, by port name."""
    return {info.device: info.description for info in sorted(list_ports.comports()) if info.vid in _VENDOR_IDS}


def is_virtual(name: str) -> bool:
    """Return whether the port `name` belongs to a virtual site. `is_simulated` also detects its link's target."""
    return name.startswith("virtual://") or (
        Path(name).is_symlink() and Path(name).with_name(SIMULATOR_LOCK_FILE).exists()
    )


def is_simulated(name: str, site: Site) -> bool:
    """Return whether `name` is a port of `radiofix sim`: a virtual port, or the pseudo-terminal that one links to."""
    directory = site.get_data_directory(True)
    return is_virtual(name) or (
        directory.is_dir()
        and name.startswith(("/dev/pts/", "/dev/ttys"))
        and any(link.resolve() == Path(name) for link in directory.iterdir())
    )


def is_native_usb(name: str) -> bool:
    """Return whether the port is the chip's own USB peripheral, and not a USB-to-UART bridge."""
    info = _get_port_info(name)
    return info is not None and info.vid == ESPRESSIF_VENDOR_ID


def get_usb_location(name: str) -> str | None:
    """Return the port's location in the USB topology, or None. Unlike its name, that survives a reset of the board."""
    info = _get_port_info(name)
    location: str = (info.location or "") if info else ""
    return location.split(":")[0] or None


def find_port_after_reset(name: str, usb_location: str | None) -> str:
    """Return the port that is now at `usb_location`, or else `name`.

    `name` has priority, since some bridges have two ports at one location.
    """
    candidates = (name, *list_attached_ports())
    return next((port for port in candidates if usb_location and get_usb_location(port) == usb_location), name)


def open_port(name: str, timeout_s: float = 0) -> serial.SerialBase:
    """Open a port name or pyserial URL exclusively, without resetting the board. `timeout_s` is for reads.

    Raises PortBusyError if another program has it open, and RadiofixError for any other failure.
    """
    try:
        port = serial.serial_for_url(
            name, BAUD_RATE, do_not_open=True, timeout=timeout_s, write_timeout=_WRITE_TIMEOUT_S, exclusive=True
        )
        # Deasserting DTR and RTS before opening resets the board, except with a CP210x on Windows, which needs it.
        info = _get_port_info(name) if os.name == "nt" else None
        is_windows_cp210x = info is not None and info.vid == _SILICON_LABS_VENDOR_ID
        if is_windows_cp210x:
            port.dtr = port.rts = False
        port.open()
        if is_windows_cp210x:
            port.dtr = port.rts = True
    except (OSError, ValueError) as error:
        error_number = getattr(error, "errno", None)
        if error_number in (errno.EBUSY, errno.EAGAIN) or "Access is denied" in str(error):
            raise PortBusyError(
                f"{name} is busy; close the program that has it, such as `radiofix monitor` or Thonny"
            ) from error
        if error_number == errno.EACCES:
            raise RadiofixError(
                f"no permission to open {name}; join its group (dialout or uucp) and log in again"
            ) from error
        raise RadiofixError(f"cannot open {name}; check the name, and that the cable carries data") from error
    return port


def is_free(name: str) -> bool:
    """Return whether no other program has the port open. Raises RadiofixError if it fails for another cause."""
    try:
        open_port(name).close()
    except PortBusyError:
        return False
    return True


def reset_board(port: serial.SerialBase) -> bool:
    """Reset the board by a pulse on RTS. Return False if the port's control lines cannot reset it."""
    info = _get_port_info(port.name or "")
    if info and (info.vid, info.pid) == _S3_NATIVE_USB_ID:
        return False
    try:
        port.dtr = False
        port.rts = True
        port.dtr = False  # Windows' usbser.sys passes RTS on only with a change of DTR
        time.sleep(_RESET_PULSE_S)
        port.rts = False
        port.dtr = False
    except OSError:
        return False
    return True


def close_port(port: serial.SerialBase) -> None:
    """Close `port` without resetting the board."""
    with contextlib.suppress(OSError):  # a pseudo-terminal or an unplugged port has no control lines
        port.rts = False  # before DTR, since the other order resets the board
        port.dtr = False
    port.close()


class LineReader:
    """Extracts a node's framed messages from a byte stream, and discards any other output between them."""

    def __init__(self) -> None:
        self._partial_line = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Return the messages that `data` completes. Invalid lines are dropped."""
        *lines, partial_line = (self._partial_line + data).split(bytes([serial_framing.END_BYTE]))
        self._partial_line = partial_line[-_MAX_LINE_BYTES:]
        messages = []
        for line in lines:
            _, start_byte, encoded = line.rpartition(bytes([serial_framing.START_BYTE]))
            if start_byte and (message := serial_framing.decode_line(encoded)) is not None:
                messages.append(message)
        return messages


class Connection:
    """A serial link to a node, which reconnects by itself. Construction raises as `open_port` does.

    Flow control is stop-and-wait, because a node's input buffer holds only one line. `last_receipt_s` is the
    steady time at which the node last confirmed a line, or None.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._usb_location = get_usb_location(name)
        self._port: serial.SerialBase | None = open_port(name)
        self.clock: Clock = getattr(self._port, "clock", HOST_CLOCK)  # a virtual port has the simulated clock
        self._reader = LineReader()
        self._send_queue: deque[bytes] = deque(maxlen=_MAX_QUEUED_MESSAGES)
        self._next_attempt_s = 0.0
        self.last_receipt_s: float | None = None
        self._drained_s = self.clock.time()  # when the input buffer was last empty
        self._earliest_arrival_s = self._drained_s  # of the messages of the last poll

    @property
    def is_delayed(self) -> bool:
        """Whether the messages of the last `poll` may have arrived more than MAX_READ_DELAY_S ago."""
        return self.clock.time() - self._earliest_arrival_s > MAX_READ_DELAY_S

    def close(self) -> None:
        """Close the port, if it is open."""
        if self._port:
            close_port(self._port)
        self._port = None

    def send(self, message: bytes) -> None:
        """Queue `message` for `poll`. It is dropped if the port is closed or an equal message is queued."""
        if self._port and message not in self._send_queue:
            self._send_queue.append(message)

    def poll(self) -> list[bytes]:
        """Send the next line if it is due, and return the messages received. Never block; reconnect if necessary."""
        now_s = self.clock.time()
        if not self._port:
            self._drained_s = now_s
        self._earliest_arrival_s = self._drained_s
        try:
            if not self._port and now_s >= self._next_attempt_s:
                self._next_attempt_s = now_s + _RECONNECT_INTERVAL_S
                self._port = open_port(find_port_after_reset(self.name, self._usb_location))
                log.info("%s is reconnected", self.name)
            return self._read_and_write(self._port, now_s) if self._port else []
        except RadiofixError:
            return []
        except OSError:
            log.warning("%s is disconnected; waiting for it to reconnect", self.name)
            self.close()
            self._send_queue.clear()
            return []

    def _read_and_write(self, port: serial.SerialBase, now_s: float) -> list[bytes]:
        data = port.read(_READ_BYTES)
        if len(data) < _MIN_BACKLOG_READ_BYTES:
            self._drained_s = now_s
        messages = self._reader.feed(data)
        has_receipt = _RECEIPT in messages
        if has_receipt:  # other messages prove no running firmware, since MicroPython's REPL echoes the host's lines
            self.last_receipt_s = now_s
        is_awaiting_receipt = not has_receipt and 0 < self._next_attempt_s - now_s <= _RECEIPT_TIMEOUT_S
        if self._send_queue and not is_awaiting_receipt:
            port.write(serial_framing.encode_line(self._send_queue.popleft()))
            self._next_attempt_s = now_s + _RECEIPT_TIMEOUT_S
        elif has_receipt:
            self._next_attempt_s = now_s
        return [message for message in messages if message != _RECEIPT]
