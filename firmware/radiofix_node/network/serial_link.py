"""A node's end of the serial link. Output is queued, since a write that overfills the UART's FIFO blocks for 10 ms."""

from ..protocol import messages, serial_framing
from ..protocol.frame_encryption import copy_bytes
from ..viper import const, micropython, ptr8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..hal.hardware import Clock
    from ..hal.serial_port import SerialPort

_FIFO_BYTES = const(120)  # of 128
_BYTE_US = const(87)  # at 115200 baud
_USB_PACKET_BYTES = const(64)
_MAX_READ_BYTES = const(64)  # per call, so that an anchor meets its reply slots
_RECEIPT_RESERVE_BYTES = const(64)
_OUTSIDE_LINE = const(-1)


class SerialLink:
    """Framed messages on a serial port. A full queue drops the new message; an overlong input line is dropped too."""

    def __init__(self, port: "SerialPort", clock: "Clock", queue_bytes: int) -> None:
        self.port = port
        self._clock = clock
        self._fifo_empty_us = clock.ticks_us()  # when the UART will have sent all that was written
        self._line = bytearray(serial_framing.MAX_DOWNLINK_CHARS)
        self._input_refs = port.ipoll, port.readinto, bytearray(1), self._line
        self._line_size = _OUTSIDE_LINE
        self._queue = memoryview(bytearray(queue_bytes))
        self._queue_start = 0
        self.queued_bytes = 0
        self.dropped_count = 0

    @micropython.native
    def queue_message(self, message: "bytes | bytearray", reserve_bytes: int = _RECEIPT_RESERVE_BYTES) -> None:
        """Queue `message` if `reserve_bytes` then stay free, so that a receipt always fits."""
        queue = self._queue
        size = serial_framing.get_line_size(len(message))
        queued_bytes = self.queued_bytes
        if queued_bytes + size + reserve_bytes > len(queue):
            self.dropped_count += 1
            return
        if not queued_bytes:
            self._queue_start = 0
        elif self._queue_start + queued_bytes + size > len(queue):
            copy_bytes(queue, 0, queue, self._queue_start, queued_bytes)
            self._queue_start = 0
        serial_framing.write_line(queue, self._queue_start + queued_bytes, message)
        self.queued_bytes = queued_bytes + size

    @micropython.viper
    def fill_fifo(self) -> bool:
        """Write what the UART's FIFO accepts without blocking. Returns False if nothing was written.

        Unless the whole queue fits, it waits until half of the FIFO is free.
        """
        now_us = int(self._clock.ticks_us())
        busy_us = int(self._fifo_empty_us) - now_us & messages.TICK_MASK
        if busy_us > _FIFO_BYTES * _BYTE_US:  # that time is in the past
            busy_us = 0
        size = int(self.queued_bytes)
        free_bytes = (_FIFO_BYTES * _BYTE_US - busy_us) // _BYTE_US
        if size == 0 or (free_bytes < size and free_bytes < _FIFO_BYTES // 2):
            return False
        size = size if size < free_bytes else free_bytes
        self._write_queued(size)
        self._fifo_empty_us = now_us + busy_us + _BYTE_US * size & messages.TICK_MASK
        return True

    def flush(self) -> None:
        """Write the whole queue, blocking if necessary. For a node that has no reply slot to meet."""
        while self.queued_bytes:
            self._write_queued(self.queued_bytes)

    def _write_queued(self, size: int) -> None:
        # On USB-Serial-JTAG, MicroPython 1.29 withholds a write that ends in a full packet until the next write.
        # The last byte of such a write stays queued, and follows as a short packet.
        if size % _USB_PACKET_BYTES == 0:
            size -= 1
        start = self._queue_start
        self._queue_start = start + size
        self.queued_bytes -= size
        self.port.write(self._queue[start : start + size])

    @micropython.viper
    def poll_message(self) -> "bytes | None":
        """Read the available input without blocking, and return a message if that completes one.

        An empty message is then queued as a receipt. The host waits for it before it sends the next line.
        """
        ipoll, readinto, byte_buffer, line_buffer = self._input_refs
        remaining_bytes = _MAX_READ_BYTES
        for _ in ipoll(0):
            received = ptr8(byte_buffer)
            line_size = int(self._line_size)
            line = ptr8(line_buffer)
            while remaining_bytes:
                readinto(byte_buffer)
                byte = received[0]
                if byte == serial_framing.END_BYTE and line_size >= 0:
                    return self._finish_line(line_size)
                if byte == serial_framing.START_BYTE:
                    line_size = 0
                elif line_size >= 0 and line_size < serial_framing.MAX_DOWNLINK_CHARS:
                    line[line_size] = byte
                    line_size += 1
                else:
                    line_size = _OUTSIDE_LINE
                next_remaining_bytes = 0
                for _ in ipoll(0):
                    next_remaining_bytes = remaining_bytes - 1
                remaining_bytes = next_remaining_bytes
            self._line_size = line_size
            break
        return None

    def _finish_line(self, size: int) -> "bytes | None":
        self._line_size = _OUTSIDE_LINE
        message = serial_framing.decode_line(self._line[:size])
        if message is not None:
            self.queue_message(b"", 0)
        return message
