"""Records from a PPK2. It runs as a separate process, because ppk2-api is GPL."""

import contextlib
import sys
import tempfile
import time
from typing import IO, Any

import numpy as np
from ppk2_api.ppk2_api import PPK2_API
from serial.tools.list_ports import comports

_RATE_HZ = 100_000
_SAMPLE_BYTES = 4
_SEQUENCE_SHIFT = 18  # a sample's 6-bit sequence number starts at this bit
_SEQUENCE_MODULUS = 64
_PHASE_PINS_MASK = 0b111
_CALIBRATION_MV = 3300  # the library needs a supply voltage to convert samples, in ammeter mode too
_TIMING_TOLERANCE_S = 0.2  # for starting and stopping the stream
_CLOCK_TOLERANCE = 0.001  # relative, between the host and the PPK2


def _record_raw_samples(meter: Any, duration_s: float, source_mv: int, raw_file: IO[bytes]) -> float:
    """Record unconverted samples, so that reading keeps up with the stream. Return the elapsed seconds."""
    meter.stop_measuring()  # an earlier stream would corrupt the calibration data
    time.sleep(0.2)
    meter.get_data()
    if not meter.get_modifiers():
        sys.exit("it did not send its calibration; reconnect it")
    if source_mv:  # set the voltage first, because the previous setting may be 5 V
        meter.set_source_voltage(source_mv)
        meter.use_source_meter()
    else:
        meter.use_ampere_meter()
        meter.set_source_voltage(_CALIBRATION_MV)
    meter.toggle_DUT_power("ON")
    meter.start_measuring()
    start_s = time.monotonic()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            while time.monotonic() - start_s < duration_s:
                raw_file.write(meter.ser.read(1) + meter.get_data())
    finally:
        meter.stop_measuring()
        if source_mv:
            meter.toggle_DUT_power("OFF")
    return time.monotonic() - start_s


def _convert_samples(meter: Any, raw_file: IO[bytes], file: IO[str]) -> int:
    """Write the `raw` samples to `file` as CSV rows, and return the number of sample periods that they span.

    The sequence numbers, which the library ignores, reveal gaps of fewer than _SEQUENCE_MODULUS samples.
    """
    last_index = -1
    last_sequence = None
    while len(data := raw_file.read(2**20)) >= _SAMPLE_BYTES:
        data = data[: len(data) - len(data) % _SAMPLE_BYTES]
        sequences = (np.frombuffer(data, "<u4") >> _SEQUENCE_SHIFT).astype(np.int64)
        differences = np.diff(sequences, prepend=sequences[0] - 1 if last_sequence is None else last_sequence)
        indices = last_index + np.cumsum((differences - 1) % _SEQUENCE_MODULUS + 1)
        currents_ua, pin_states = meter.get_samples(data)
        for index, current_ua, pins in zip(indices.tolist(), currents_ua, pin_states, strict=True):
            file.write(f"{index / _RATE_HZ:.5f},{current_ua / 1e6:.5g},{pins & _PHASE_PINS_MASK}\n")
        last_index = indices[-1]
        last_sequence = sequences[-1]
    return last_index + 1


def _find_data_ports() -> list[str]:
    """Return one port per PPK2. With current firmware it has two, and the first interface carries the samples."""
    names = PPK2_API.list_devices()
    ports = sorted((port for port in comports() if port.device in names), key=lambda port: port.location or port.device)
    return list({port.serial_number: port.device for port in reversed(ports)}.values())


def main(port: str, duration_s: str, source_mv: str, path: str, header: str) -> None:
    """Record to the new file `path`, which starts with `header`. A `source_mv` of "0" selects ammeter mode."""
    ports = [port] if port else _find_data_ports()
    if len(ports) != 1:
        sys.exit(f"choose its port with --port: {', '.join(ports)}" if ports else "none is attached")
    meter = PPK2_API(ports[0], timeout=0.1, exclusive=True)
    with tempfile.TemporaryFile() as raw_file:
        elapsed_s = _record_raw_samples(meter, float(duration_s), int(source_mv), raw_file)
        raw_file.seek(0)
        with open(path, "x", encoding="ascii") as file:
            file.write(header)
            missing_s = elapsed_s - _convert_samples(meter, raw_file, file) / _RATE_HZ
    if missing_s > _TIMING_TOLERANCE_S + _CLOCK_TOLERANCE * elapsed_s:
        print(
            f"By the host's clock, about {missing_s * _RATE_HZ:,.0f} more samples were lost at unknown times",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
