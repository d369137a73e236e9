"""Reads current captures in chunks: radiofix's CSV, the PPK2 app's recordings and CSV, and Joulescope's CSV."""

import csv
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, ValidationError

from radiofix_codegen.model.model_types import Array

from ..errors import MAX_QUOTED_CHARS, RadiofixError
from ..io.readers import csv_format
from ..io.readers.dates import may_be_serial_dates, parse_dates
from ..io.text import detect_encoding

HEADER_PREFIX = "# radiofix capture "
FORMAT_VERSION = 1
COLUMN_HEADER = "time_s,current_a,pins"
MAX_LINE_CHARS = 10_000
_CHUNK_ROWS = 500_000
_HEAD_LINE_COUNT = 200  # the lines from which the format is detected
_ENCODING_SAMPLE_BYTES = 10_000  # only the header can have characters beyond ASCII
_UNKNOWN_PINS = -1
_PIN_WEIGHTS = [1, 2, 4]  # of the three phase pins in a phase code
_JOULESCOPE_COLUMNS = ["time", "current", "voltage", "power", "charge", "energy"]  # its header is optional
_PPK2_API_COLUMNS = ["ts", "avg1000"]  # that library's logger writes day-first dates and microamperes
_PPK2_FRAME = np.dtype([("current_ua", "<f4"), ("bits", ">u2")])
_PPK2_LOW, _PPK2_HIGH = 1, 2  # the two-bit state of a digital input
_PIN_ROLES = ("d0", "d1", "d2")
_PIN_CODE_ROLES = ("pins", "d0-d7")
# Joulescope's names are the device's, then ".i", ".v" or the number of an input.
_NAME_PATTERN_BY_ROLE = {
    "time": r"time(?:stamp)?(?:[ _(\[]+(?P<prefix>[mun]?)s[)\]]?)?",
    "current": r"(?:current|.*\.i)(?:[ _(\[]+(?P<prefix>[mun]?)a[)\]]?)?",
    "voltage": r"(?:voltage|.*\.v)(?:[ _(\[]+(?P<prefix>m?)v[)\]]?)?",
    **{role: role for role in ("charge", *_PIN_CODE_ROLES)},
    **{role: rf"{role}|.*\.{pin}" for pin, role in enumerate(_PIN_ROLES)},
}
_FACTOR_BY_SI_PREFIX = {"": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
# A sample begins with a number, an ISO date, or another date whose time of day is followed by a cell with a number.
_SAMPLE_LINE = re.compile(r'\s*"?([-+]?[\d.]+([eE,;\t"]|T\d|-\d)|\d[^,;\t]*:\d\d:\d\d[^,;\t]*[,;\t][ "]*[-+]?\d)')


class CaptureMetadata(BaseModel):
    """The JSON in the first line of a capture that radiofix wrote. Other captures get the defaults."""

    format: int = FORMAT_VERSION
    name: str = ""  # of the meter
    volts: float | None = None
    step_a: float = Field(0.0, ge=0)  # the meter's resolution
    limit_a: float | None = None  # its full scale
    simulated: bool = False

    def format_header(self) -> str:
        """Return the two lines that precede a capture's samples."""
        return f"{HEADER_PREFIX}{self.model_dump_json()}\n{COLUMN_HEADER}\n"


@dataclass(frozen=True)
class Samples:
    """Consecutive samples of a capture. Each array has shape (samples,)."""

    time_s: Array
    current_a: Array
    volts: Array | None
    pins: Array  # the code on the three phase pins, or -1 where it is unknown


class _Column(NamedTuple):
    label: str  # in the parsed DataFrame
    si_factor: float
    has_unit: bool  # in its name


def _parse_ppk2_inputs(text: str) -> int:
    """Return the phase code in the PPK2 app's digits for D0 to D7, where X means both levels and a dash unknown."""
    text = text.zfill(8)  # a spreadsheet drops leading zeros
    return int(text[2::-1], 2) if re.match("[01]{3}", text) else _UNKNOWN_PINS


def _parse_phase_code(text: str) -> int:
    return int(text) if re.fullmatch("[0-7]", text) else _UNKNOWN_PINS


def _parse_pin_level(text: str) -> int:
    """Return 0 or 1 for one pin, rounding the mean over a sample that Joulescope gives; -1 if it is no level."""
    is_level = re.fullmatch(r"[01]([.,]\d*)?(e[-+]?0+)?|[\d.,]+e-\d+", text)
    return round(float(text.replace(",", "."))) if is_level else _UNKNOWN_PINS


class Ppk2Recording:
    """A .ppk2 file: a zip of binary frames and their sample rate. Iterating raises RadiofixError if it is damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata = CaptureMetadata()

    def __iter__(self) -> Iterator[Samples]:
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open("session.raw") as frame_file:
                with archive.open("metadata.json") as file:
                    period_s = 1 / abs(json.loads(file.read(MAX_LINE_CHARS))["metadata"]["samplesPerSecond"])
                frame_count = 0
                while data := frame_file.read(_CHUNK_ROWS * _PPK2_FRAME.itemsize):
                    frames = np.frombuffer(data, _PPK2_FRAME, len(data) // _PPK2_FRAME.itemsize)
                    time_s = (frame_count + np.arange(len(frames))) * period_s
                    frame_count += len(frames)
                    is_valid = np.isfinite(frames["current_ua"])
                    if is_valid.any():
                        current_a = frames["current_ua"][is_valid].astype(float) / 1e6
                        yield Samples(time_s[is_valid], current_a, None, self._decode_pins(frames["bits"][is_valid]))
        except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, ZeroDivisionError) as error:
            raise RadiofixError(f"{self.path} is not a recording of the PPK2 app, or is damaged") from error

    @staticmethod
    def _decode_pins(bits: Array) -> Array:
        """Return the phase code of each frame, whose `bits` hold two bits for each input."""
        states = (bits.astype(int) >> np.array([[0], [2], [4]])) & 0b11
        is_known = np.isin(states, (_PPK2_LOW, _PPK2_HIGH)).all(axis=0)
        return np.where(is_known, _PIN_WEIGHTS @ (states - _PPK2_LOW), _UNKNOWN_PINS)


class CsvCapture:
    """A capture in CSV, whose format is detected from its first lines.

    Opening it raises RadiofixError if it has no current or time column, and iterating does for an invalid sample.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as binary_file:
            self._encoding = detect_encoding(binary_file.read(_ENCODING_SAMPLE_BYTES), path)
        with path.open(encoding=self._encoding, errors="replace") as file:
            head = csv_format.read_head(file, _HEAD_LINE_COUNT, MAX_LINE_CHARS)
        self.metadata = self._parse_metadata(head[0] if head else "")
        self._header_line_count = next((index for index, line in enumerate(head) if _SAMPLE_LINE.match(line)), -1)
        if self._header_line_count < 0:
            self._reject("no samples; expected a CSV file from `energy measure`, the PPK2 app or Joulescope")
        sample_lines = head[self._header_line_count :]
        self._delimiter = csv_format.detect_delimiter(sample_lines)
        self._decimal_separator = csv_format.detect_decimal_separator(sample_lines, self._delimiter)
        self._first_sample = csv_format.split_line(sample_lines[0], self._delimiter)
        self._is_day_first: bool | None = None
        self._columns = self._find_columns(head[: self._header_line_count])
        if not {"time", "charge"} & self._columns.keys():
            self._reject("no column holds the time; export it again with time stamps")

    def _reject(self, message: str) -> NoReturn:
        raise RadiofixError(f"{self.path}: {message}")

    def _parse_metadata(self, first_line: str) -> CaptureMetadata:
        if not first_line.startswith(HEADER_PREFIX):
            return CaptureMetadata()
        try:
            fields, _ = json.JSONDecoder().raw_decode(first_line, len(HEADER_PREFIX))
            metadata = CaptureMetadata.model_validate(fields)
        except ValueError, ValidationError, RecursionError:
            self._reject("the metadata in line 1 is damaged")
        if metadata.format > FORMAT_VERSION:
            self._reject(f"format {metadata.format} is newer than this radiofix; upgrade it")
        return metadata

    def _find_columns(self, header_lines: list[str]) -> dict[str, _Column]:
        """Return the column of each role, from the nearest header above the samples that names a current.

        The header may be a comment, or have comments below it.
        """
        lines = [line for line in reversed(header_lines) if line.strip(",;\t \n")]
        comment_count = len(list(itertools.takewhile(lambda line: line.startswith("#"), lines)))
        headers = [self._split_header(line) for line in lines[: comment_count + 1]]
        if headers[:1] == [_PPK2_API_COLUMNS]:
            self._is_day_first = True
            headers = [["time", "current (ua)"]]
        if len(self._first_sample) == len(_JOULESCOPE_COLUMNS) and comment_count == len(lines):
            headers.append(_JOULESCOPE_COLUMNS)
        for names in headers:
            if "current" in (columns := self._match_roles(names)):
                return columns
        self._reject(f"line {len(header_lines) + 1} is the first sample, and the line above it names no current")

    def _split_header(self, line: str) -> list[str]:
        names = csv_format.split_line(line.lower().replace("µ", "u"), self._delimiter)
        return [name.strip('#" ') for name in names]

    def _match_roles(self, names: list[str]) -> dict[str, _Column]:
        """Return the column of each role that one of `names` matches. Raises RadiofixError if two match one role."""
        columns: dict[str, _Column] = {}
        for index, name in enumerate(names[: len(self._first_sample)]):
            for role, pattern in _NAME_PATTERN_BY_ROLE.items():
                if match := re.fullmatch(pattern, name):
                    if role in columns:
                        self._reject(f"two columns hold the {role}; export one device at a time")
                    prefix = match.groupdict().get("prefix")
                    columns[role] = _Column(str(index), _FACTOR_BY_SI_PREFIX[prefix or ""], prefix is not None)
        return columns

    def _parse_elapsed_s(self, dates: pd.Series, first_date: str) -> pd.Series:
        """Return the seconds from `first_date` to each of `dates`. Parsing them together gives them one format."""
        timestamps = parse_dates(pd.concat([pd.Series([first_date]), dates.dropna()]), self._is_day_first)
        if timestamps is None:
            self._reject("day and month in its times could be swapped; write dates as 2026-03-31")
        return (timestamps.iloc[1:] - timestamps.iloc[0]).dt.total_seconds().reindex(dates.index)

    def _read_values(self, chunk: pd.DataFrame, role: str) -> Array:
        """Return the column of `role` in SI units, with NaN for an empty cell."""
        column = self._columns[role]
        cells = chunk[column.label]
        first_cell = self._first_sample[int(column.label)]
        if cells.dtype.kind in "fi":
            values = cells
        elif role == "time" and re.search("[T:]", first_cell):
            values = self._parse_elapsed_s(cells, first_cell)
        else:
            values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
        is_invalid = (values.isna() & cells.notna()) | np.isinf(values)
        if is_invalid.any():
            text = str(cells[is_invalid].iloc[0])[:MAX_QUOTED_CHARS]
            self._reject(f"sample {is_invalid.idxmax() + 1:,} has {text!r} for its {role}")
        return np.asarray(values.to_numpy(float) * column.si_factor)

    def _check_not_serial_dates(self, times: Array) -> None:
        """Raise RadiofixError if the first `times` have no unit, and could be days as well as seconds."""
        median_step = pd.Series(times).diff().median()
        if not self._columns["time"].has_unit and may_be_serial_dates(times[0], median_step):
            self._reject(
                f"the first time, {times[0]:g}, could be seconds or a spreadsheet's date; "
                "name the column time_s, or write dates as 2026-03-31 14:05:09"
            )

    def _read_pins(self, chunk: pd.DataFrame) -> Array:
        """Return the phase code of each sample, from one column of codes or from a column for each pin."""

        def decode_column(role: str, parse: Callable[[str], int]) -> Array:
            cells = chunk[self._columns[role].label].cat
            values = [parse(str(text).strip()) for text in cells.categories]
            return np.array([*values, _UNKNOWN_PINS], np.int8)[cells.codes]  # an empty cell's category code is -1

        if "d0-d7" in self._columns:
            return decode_column("d0-d7", _parse_ppk2_inputs)
        if "pins" in self._columns:
            return decode_column("pins", _parse_phase_code)
        if self._columns.keys() >= set(_PIN_ROLES):
            levels = np.array([decode_column(role, _parse_pin_level) for role in _PIN_ROLES])
            return np.where(levels.min(axis=0) < 0, _UNKNOWN_PINS, _PIN_WEIGHTS @ levels)
        return np.full(len(chunk), _UNKNOWN_PINS)

    def _read_volts(self, chunk: pd.DataFrame) -> Array | None:
        """Return the voltage with gaps filled from their neighbours, or None if the chunk has none."""
        if "voltage" not in self._columns:
            return None
        volts = pd.Series(self._read_values(chunk, "voltage")).ffill().bfill()
        return None if volts.isna().any() else volts.to_numpy()

    def _read_chunks(self) -> Iterator[pd.DataFrame]:
        pin_columns = [column for role, column in self._columns.items() if role in _PIN_ROLES + _PIN_CODE_ROLES]
        return pd.read_csv(
            self.path,
            encoding=self._encoding,
            encoding_errors="replace",
            sep=self._delimiter,
            decimal=self._decimal_separator,
            skiprows=self._header_line_count,
            comment="#",
            names=list(map(str, range(len(self._first_sample)))),
            usecols=[column.label for column in self._columns.values()],
            index_col=False,
            dtype={column.label: "category" for column in pin_columns},
            chunksize=_CHUNK_ROWS,
            low_memory=False,
        )

    def __iter__(self) -> Iterator[Samples]:
        period_s = 0.0
        try:
            for chunk in self._read_chunks():
                current_a = self._read_values(chunk, "current")
                if "time" in self._columns:
                    time_s = self._read_values(chunk, "time")
                    if chunk.index[0] == 0:
                        self._check_not_serial_dates(time_s)
                else:
                    if not period_s:  # from Joulescope's cumulative charge: period = charge / sum of the currents
                        period_s = float(np.ptp(self._read_values(chunk, "charge")) / abs(current_a[1:].sum() or 1))
                    time_s = chunk.index.to_numpy() * period_s
                volts = self._read_volts(chunk)
                is_valid = np.isfinite(time_s + current_a)
                if is_valid.any():
                    volts = None if volts is None else volts[is_valid]
                    yield Samples(time_s[is_valid], current_a[is_valid], volts, self._read_pins(chunk)[is_valid])
        except (pd.errors.ParserError, csv.Error, ValueError) as error:
            self._reject(csv_format.describe_parser_error(error))


def open_capture(path: Path) -> CsvCapture | Ppk2Recording:
    """Return an iterable of the capture's `Samples`. Raises RadiofixError if its format is not recognised."""
    return Ppk2Recording(path) if zipfile.is_zipfile(path) else CsvCapture(path)
