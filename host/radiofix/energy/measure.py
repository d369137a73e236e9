"""Records a current capture from a meter node or from a Nordic PPK2."""

import contextlib
import logging
import struct
import subprocess
import sys
from pathlib import Path

from radiofix_node.protocol import messages

from ..errors import RadiofixError, require_extra
from ..gateway.ports import Connection, is_virtual
from .captures import CaptureMetadata

log = logging.getLogger(__name__)
SAFE_VOLTS = (3.0, 3.6)  # of every supported chip's 3V3 pin
_HEADER = struct.Struct(messages.SAMPLES_HEADER)
_SAMPLE_TIMEOUT_S = 8.0
_POLL_INTERVAL_S = 0.02
_TICKS_PERIOD = 2**30  # the meter node's microsecond counter wraps here
_OFFSET_UNIT_US = 16  # of a sample's time offset within its message
_INA219_STEP_NV = 10_000  # the INA226 has a finer step
_MIN_SUPPLY_MV = 1000  # a lower reading means that the VBUS pin is unconnected
_PPK2_STEP_A = 2e-7


def _check_absent(path: Path) -> None:
    if path.exists():
        raise RadiofixError(f"{path} exists; choose another name")


def record_meter_node(port: str, path: Path, duration_s: float, shunt_ohms: float) -> None:
    """Record `duration_s` of samples from the meter node at `port` to the new file `path`.

    Ctrl-C ends the recording and keeps the file. Raises RadiofixError if `path` exists, or the node stops or restarts.
    """
    _check_absent(path)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        connection = Connection(port)
        stack.callback(connection.close)
        file = None
        previous_ticks_us = elapsed_us = previous_pins = 0
        last_received_s = connection.clock.time()
        while elapsed_us < 1e6 * duration_s:
            connection.clock.sleep(_POLL_INTERVAL_S)
            for message in connection.poll():
                if message[0] != messages.SAMPLES:
                    continue
                last_received_s = connection.clock.time()
                _, step_nv, max_steps, _, supply_mv, ticks_us = _HEADER.unpack_from(message)
                step_a = 1e-9 * step_nv / shunt_ohms
                if not file:
                    metadata = CaptureMetadata(
                        name="INA226" if step_nv < _INA219_STEP_NV else "INA219",
                        volts=supply_mv / 1000 if supply_mv > _MIN_SUPPLY_MV else None,
                        step_a=step_a,
                        limit_a=step_a * max_steps,
                        simulated=is_virtual(port),
                    )
                    file = stack.enter_context(path.open("x", encoding="ascii"))
                    file.write(metadata.format_header())
                    previous_ticks_us = ticks_us
                gap_us = (ticks_us - previous_ticks_us) % _TICKS_PERIOD
                if gap_us > 2e6 * _SAMPLE_TIMEOUT_S:
                    raise RadiofixError(f"the meter on {port} restarted; {path} has the earlier samples")
                elapsed_us += gap_us
                previous_ticks_us = ticks_us
                for offset, steps, pins in struct.iter_unpack(messages.SAMPLE, message[_HEADER.size :]):
                    time_s = (elapsed_us + _OFFSET_UNIT_US * offset) / 1e6
                    # The pins are read when a conversion ends, and one that ends in sleep may have begun awake.
                    file.write(f"{time_s:.6f},{steps * step_a:.6g},{pins or previous_pins}\n")
                    previous_pins = pins
            if connection.clock.time() - last_received_s > _SAMPLE_TIMEOUT_S:
                raise RadiofixError(
                    f"no samples from {port} for {_SAMPLE_TIMEOUT_S:g} s; flash it with --role meter,"
                    " and check SDA and SCL"
                )


def record_ppk2(port: str | None, path: Path, duration_s: float, source_volts: float | None) -> None:
    """Record `duration_s` of samples from a PPK2 to the new file `path`.

    The PPK2 powers the board at `source_volts`, or acts as an ammeter if that is None. Raises RadiofixError if the
    voltage is outside SAFE_VOLTS, `path` exists, or the PPK2 fails.
    """
    min_volts, max_volts = SAFE_VOLTS
    if source_volts is not None and not min_volts <= source_volts <= max_volts:
        raise RadiofixError(
            f"--source-volts {source_volts:g} could harm the board; use {min_volts:g} to {max_volts:g} V"
        )
    require_extra("ppk2", "ppk2_api")
    _check_absent(path)
    header = CaptureMetadata(name="PPK2", volts=source_volts, step_a=_PPK2_STEP_A).format_header()
    arguments = [port or "", str(duration_s), str(round(1000 * (source_volts or 0))), str(path), header]
    with subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("ppk2_process.py"), *arguments], stderr=subprocess.PIPE
    ) as child:
        try:
            stderr = child.communicate()[1]
        except KeyboardInterrupt:  # the child also received SIGINT, and is writing its samples
            stderr = child.communicate()[1]
    last_line = (stderr.decode(errors="replace").strip().splitlines() or [""])[-1]
    if child.returncode:
        raise RadiofixError(f"the PPK2 failed: {last_line}")
    if last_line:
        log.warning("%s", last_line)
