"""Loads board definitions: one TOML file for each chip, with its memory, pins and supply currents."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

lazy from pydantic import TypeAdapter, ValidationError

from ..errors import RadiofixError

_PACKAGED_DIRECTORY = Path(__file__).parents[1] / "board_definitions"
BOARD_DIRECTORY = _PACKAGED_DIRECTORY if _PACKAGED_DIRECTORY.is_dir() else Path(__file__).parents[3] / "boards"
_ARCHITECTURES = (
    "rv32imc",
    "xtensawin",
    "xtensa",
    "armv6m",
    "armv7m",
    "armv7em",
    "armv7emsp",
    "armv7emdp",
    "x64",
    "x86",
)


@dataclass(frozen=True)
class Supply:
    """The current in each power state, for a bare chip or for a development board."""

    source: str  # the origin of the currents below
    volts: float
    transmit_ma: float
    receive_ma: float
    awake_ma: float
    light_sleep_ma: float
    deep_sleep_ma: float


@dataclass(frozen=True)
class Board:
    """A board definition. The fields are the keys of its file, and `name` is the file's stem."""

    name: str
    chip: str
    march: str  # mpy-cross's name for the instruction set
    image: str  # the name of the official MicroPython build
    image_chip_id: int  # in that image's header
    flash_offset: int  # where the image is written
    heap_bytes: int  # free with Wi-Fi on, for Python's heap and the system heap together
    light_sleep: bool  # whether machine.lightsleep works
    phase_pins: list[int]  # the outputs that mark a fix's phases for a current meter
    i2c_pins: list[int]  # SDA, SCL
    supply: dict[str, Supply]
    first_heap_bytes: int = 64_000  # the size of Python's heap before it grows
    ble_heap_bytes: int | None = None  # the limit on Python's heap with which BLE still starts; None for none
    code_in_heap: bool = False  # Viper's machine code stays in Python's heap
    code_in_iram: bool = False  # it goes into instruction RAM; if neither is set, into the system heap
    wake_source: str = "ext1"  # which of the esp32 module's wake_on_ calls the chip has
    wake_pins: tuple[int, ...] = ()  # without those that boot or USB needs
    adc_pins: tuple[int, ...] = ()


def list_board_names() -> list[str]:
    """Return the names of the built-in boards, sorted."""
    return sorted(path.stem for path in BOARD_DIRECTORY.glob("*.toml"))


def load_board(name: str | Path) -> Board:
    """Load a built-in board by name, or a board file by path. Raises RadiofixError if it is missing or invalid."""
    path = BOARD_DIRECTORY / f"{name}.toml" if name in list_board_names() else Path(name)
    if not path.is_file():
        raise RadiofixError(
            f"no board is named {str(name)!r}; choose from {', '.join(list_board_names())}, or name a file"
        )
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        board = TypeAdapter(Board).validate_python(data | {"name": path.stem})
    except ValidationError as error:
        first_error = error.errors()[0]
        raise RadiofixError(f"{path}: {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}") from error
    except (ValueError, RecursionError) as error:
        raise RadiofixError(f"{path} is not a board file: {error}") from error
    if board.march not in _ARCHITECTURES:
        raise RadiofixError(f"{path}: march must be one of {', '.join(_ARCHITECTURES)}, and is {board.march!r}")
    return board


def load_all_boards() -> list[Board]:
    """Load every built-in board."""
    return [load_board(name) for name in list_board_names()]
