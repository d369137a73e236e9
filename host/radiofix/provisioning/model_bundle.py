"""Builds a model's files for a node: the table, the kernel for its chip, and test vectors."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from radiofix_codegen import FIRMWARE_DIRECTORY
from radiofix_codegen.firmware.build import build_modules
from radiofix_codegen.generate import Program, generate_program
from radiofix_codegen.model.model_types import Model, encode_rssi
from radiofix_codegen.mpy import compile_mpy
from radiofix_codegen.odometry import generate_odometry_program
from radiofix_codegen.runners import cpython
from radiofix_codegen.runners.batch import Batch
from radiofix_node.hal import storage
from radiofix_node.positioning import odometry
from radiofix_node.positioning.kernel_runner import RESET_ELAPSED_MS
from radiofix_node.positioning.model_table import MAGIC, Table
from radiofix_node.protocol.messages import VERSION

from ..errors import RadiofixError, translate_path_errors
from ..io.files import check_output_path, write_atomically
from ..io.model_file import resolve_model
from ..site.boards import Board, load_board
from ..site.floor_plan import encode_rooms_for_node
from ..site.memory_budget import check_tag_memory, compute_ram_bytes
lazy from ..evaluation.quantisation import describe_quantisation

log = logging.getLogger(__name__)
_TEST_SCAN_COUNT = 4
_MAX_TEST_READINGS = 24  # per scan, which limits the size of the test vectors
_TEST_RSSI_CODE_RANGE = (80, 150)  # for a model without a survey
_MANIFEST_FILE = "package.json"
_INSTALL_DIRECTORY = "radiofix_model"  # the tracker's default model directory


@dataclass(frozen=True)
class Bundle:
    """The contents of a model's files on a node."""

    table: bytes
    kernel: bytes
    test_vectors: bytes
    odometry_kernel: bytes  # empty if the model cannot use odometry

    @property
    def model_id(self) -> int:
        """The id in the table's header."""
        return Table(self.table).model_id


def build_test_vectors(model: Model, program: Program) -> bytes:
    """Return a 4-byte length, that many bytes of scan records, and the kernel's results for them on CPython."""
    rssi_codes = np.random.default_rng(0).integers(*_TEST_RSSI_CODE_RANGE, (_TEST_SCAN_COUNT, len(model.anchors)))
    if model.survey:
        columns = [model.survey.anchors.index(name) for name in model.anchors]
        rows = np.linspace(0, len(model.survey.rssi_dbm) - 1, _TEST_SCAN_COUNT).astype(int)
        rssi_codes = encode_rssi(model.survey.rssi_dbm[rows][:, columns].astype(float))
    rssi_codes[(rssi_codes >= 0).cumsum(axis=1) > _MAX_TEST_READINGS] = -1
    batch = Batch(np.repeat(rssi_codes, 2, axis=0), np.tile([RESET_ELAPSED_MS, 1000], _TEST_SCAN_COUNT))
    records = batch.encode_records()
    return len(records).to_bytes(4, "little") + records + cpython.run_batch(program, batch).tobytes()


def build_bundle(model: Model, board: Board, march: str | None = None, radio: str = "espnow") -> Bundle:
    """Generate and compile `model` for `board`. Raises RadiofixError if it exceeds the tag's memory.

    `march` overrides the architecture for a virtual board; an empty string selects the kernel's source.
    """
    program = generate_program(model)
    kernel = compile_mpy(program.source, board.march)
    check_tag_memory(board, radio, compute_ram_bytes(program, b""), len(kernel))
    target_march = board.march if march is None else march

    def compile_source(source: str) -> bytes:
        return compile_mpy(source, target_march) if source and target_march else source.encode()

    odometry_kernel = compile_source(generate_odometry_program(model).odometry_source)
    return Bundle(program.table, compile_source(program.source), build_test_vectors(model, program), odometry_kernel)


def build_room_files(model: Model) -> dict[str, bytes]:
    """Return the file of the model's rooms by its name, or an empty dict if the model has no rooms."""
    name = storage.ROOM_NAMES if model.is_room_classifier else storage.ROOMS
    return {name: json.dumps(encode_rooms_for_node(model.rooms), ensure_ascii=False).encode()} if model.rooms else {}


@translate_path_errors
def export(model: Model | str | Path | Any, board: str | Path, folder: str | Path) -> Bundle:
    """Write a package for `mpremote mip install` to the directory `folder`, and return its bundle.

    `model` is a model, a model file or a fitted radiofix regressor, whose `to_model` is called for `board`. Raises
    RadiofixError if it exceeds the memory of `board`, or if a file that radiofix did not write would be replaced.
    """
    is_regressor = hasattr(model, "predict")
    model = resolve_model(model, board)
    output_directory = Path(folder)
    board_definition = load_board(board)
    bundle = build_bundle(model, board_definition)
    check_output_path(output_directory / storage.TABLE, MAGIC, "a radiofix table")
    check_output_path(output_directory / storage.KERNEL, b"M\x06", "a kernel")
    check_output_path(output_directory / odometry.KERNEL_FILE, b"M\x06", "a kernel")
    check_output_path(output_directory / _MANIFEST_FILE, _INSTALL_DIRECTORY.encode(), "a radiofix package", 200)
    # Both room files are always written, so that installing a model replaces those of the previous one.
    model_files = {
        storage.TABLE: bundle.table,
        storage.KERNEL: bundle.kernel,
        storage.ROOMS: b"",
        storage.ROOM_NAMES: b"",
    }
    model_files |= build_room_files(model)
    if bundle.odometry_kernel:
        model_files[odometry.KERNEL_FILE] = bundle.odometry_kernel
    runtime_files = {
        f"{FIRMWARE_DIRECTORY.name}/{path}": data
        for path, data in build_modules(["tracker"], board_definition.march).items()
    }
    if not (output_directory / _MANIFEST_FILE).exists():
        for name in (storage.ROOMS, storage.ROOM_NAMES):
            if (path := output_directory / name).exists():
                raise RadiofixError(f"{path} is not radiofix's, and would be replaced; name another directory")
    urls = [[f"{_INSTALL_DIRECTORY}/{name}", name] for name in model_files] + [[name, name] for name in runtime_files]
    manifest = json.dumps({"urls": urls, "version": VERSION}).encode()
    for name, data in (model_files | runtime_files | {_MANIFEST_FILE: manifest}).items():
        write_atomically(output_directory / name, data)
    if is_regressor:  # for a model file, the command line prints this
        log.info("%s", describe_quantisation(model))
    return bundle
