"""MicroPython's official images: downloaded, cached, and checked against the chip before anything is erased."""

import contextlib
import hashlib
import http.client
import logging
import os
import re
import struct
import urllib.request
from pathlib import Path

import numpy as np
import platformdirs

from ..errors import RadiofixError
from ..io.files import write_atomically
from ..site.boards import Board, load_all_boards

log = logging.getLogger(__name__)
MICROPYTHON_VERSION = (1, 30, 0)  # the latest release that loads the .mpy format 6.3 which our mpy-cross emits
_VERSION_TEXT = ".".join(map(str, MICROPYTHON_VERSION))
_PREVIOUS_RELEASE = "20260824-v1.29.0"  # also supported; its build date is known, so it needs no index page
DOWNLOAD_PAGES = "https://micropython.org/download"
MIRROR = "https://micropython.org/resources/firmware"
MAX_IMAGE_BYTES = 16 * 2**20
PARTITION_TABLE_ADDRESS = 0x8000
_PARTITION = struct.Struct("<2sBBII20x")  # magic, type, subtype, address, size
_HEADER = struct.Struct("<BB10xH9x?")  # magic, segments, chip id, whether a SHA-256 follows
_SEGMENT_HEADER = struct.Struct("<4xI")  # load address, size
_MAGIC = 0xE9
_CHECKSUM_SEED = 0xEF
_PARTITION_TABLE_BYTES = 0xC00
_PARTITION_MAGIC = b"\xaa\x50"
_MD5_ENTRY_MAGIC = b"\xeb\xeb"
_APPLICATION_PARTITION_TYPE = 0
_DOWNLOAD_TIMEOUT_S = 30


def _is_program_intact(program: bytes) -> bool:
    """Verify a bootloader or application: header, segments, 16-byte padding that ends in a checksum, and SHA-256."""
    magic, segment_count, _, has_hash = _HEADER.unpack_from(program)
    offset = _HEADER.size
    checksum = _CHECKSUM_SEED
    for _ in range(segment_count):
        (size,) = _SEGMENT_HEADER.unpack_from(program, offset)
        offset += _SEGMENT_HEADER.size
        checksum ^= np.bitwise_xor.reduce(np.frombuffer(program, np.uint8, size, offset))
        offset += size
    end = (offset | 15) + 1
    is_hash_valid = not has_hash or program.startswith(hashlib.sha256(program[:end]).digest(), end)
    return magic == _MAGIC and program[end - 1] == checksum and is_hash_valid


def _find_application_addresses(table: bytes) -> list[int]:
    """Return the flash addresses of the application partitions, or none if the partition table's MD5 is wrong."""
    addresses: list[int] = []
    for index, (magic, partition_type, _, address, _) in enumerate(_PARTITION.iter_unpack(table)):
        offset = index * _PARTITION.size
        if magic == _MD5_ENTRY_MAGIC:
            digest = hashlib.md5(table[:offset], usedforsecurity=False).digest()
            return addresses if table[: offset + _PARTITION.size].endswith(digest) else []
        if magic != _PARTITION_MAGIC:
            break
        if partition_type == _APPLICATION_PARTITION_TYPE:
            addresses.append(address)
    return addresses


def check_image(image: bytes, board: Board, name: str) -> None:
    """Raise RadiofixError, naming the image as `name`, unless `image` is a complete flash image for `board`."""
    if len(image) < _HEADER.size or image[0] != _MAGIC:
        raise RadiofixError(f"{name} is not an ESP32 image; download the {board.image} .bin from micropython.org")
    if (chip_id := _HEADER.unpack_from(image)[2]) != board.image_chip_id:
        chips = {definition.image_chip_id: definition.chip for definition in load_all_boards()}
        raise RadiofixError(
            f"{name} is for {chips.get(chip_id, 'another chip')}; this {board.chip} needs {board.image}"
        )
    flash = bytes(board.flash_offset) + image
    try:
        addresses = _find_application_addresses(
            flash[PARTITION_TABLE_ADDRESS : PARTITION_TABLE_ADDRESS + _PARTITION_TABLE_BYTES]
        )
        is_intact = bool(addresses) and _is_program_intact(image) and _is_program_intact(flash[addresses[0] :])
    except struct.error, IndexError, ValueError:
        is_intact = False
    if not is_intact:
        raise RadiofixError(
            f"{name} is truncated, corrupt, or an .app-bin; download the complete {board.image} .bin again"
        )


def check_image_file(path: Path, board: Board) -> Path:
    """Return `path`. Raises RadiofixError unless the file is a complete flash image for `board`."""
    with path.open("rb") as file:
        check_image(file.read(MAX_IMAGE_BYTES), board, str(path))
    return path


def _download(url: str) -> bytes:
    """Return at most MAX_IMAGE_BYTES from `url`. Raises RadiofixError if the request fails."""
    try:
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT_S) as response:
            return bytes(response.read(MAX_IMAGE_BYTES))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RadiofixError(f"cannot download {url} ({error}); fetch it yourself and use --firmware FILE") from error


def _resolve_image_name(board: Board, cache_directory: Path, index_url: str) -> str:
    """Return the image's file name, which contains a build date, from the cache or the page at `index_url`.

    Where neither has MICROPYTHON_VERSION, as on a mirror with no listing, it is the previous release's.
    """
    pattern = re.compile(rf"{re.escape(board.image)}-\d{{8}}-v{re.escape(_VERSION_TEXT)}\.bin")
    names = [path.name for path in cache_directory.glob("*.bin") if pattern.fullmatch(path.name)]
    with contextlib.suppress(RadiofixError):
        names = names or pattern.findall(_download(index_url).decode(errors="replace"))
    if not names:
        log.warning("Found no MicroPython %s at %s; using %s", _VERSION_TEXT, index_url, _PREVIOUS_RELEASE)
    return max(names, default=f"{board.image}-{_PREVIOUS_RELEASE}.bin")


def fetch_official_image(board: Board) -> Path:
    """Return the path of the board's verified MicroPython image, downloading it unless it is cached.

    Raises RadiofixError if the download fails or is not a complete image for this chip.
    """
    cache_directory = platformdirs.user_cache_path("radiofix") / "images"
    mirror = os.environ.get("RADIOFIX_IMAGE_MIRROR", "").rstrip("/")
    name = _resolve_image_name(board, cache_directory, f"{mirror}/" if mirror else f"{DOWNLOAD_PAGES}/{board.image}/")
    with contextlib.suppress(FileNotFoundError, RadiofixError):
        return check_image_file(cache_directory / name, board)
    log.info("Downloading %s", url := f"{mirror or MIRROR}/{name}")
    image = _download(url)
    check_image(image, board, f"the download of {url}")
    write_atomically(cache_directory / name, image)
    return cache_directory / name
