"""Saves and loads a model as a zip of a JSON manifest and numpy arrays. Loading runs no code from the file."""

import io
import json
import zipfile
import zlib
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from radiofix_codegen.generate import can_run_on_node, generate_program
from radiofix_codegen.model import model_types, validation
from radiofix_codegen.model.model_types import Model
from radiofix_node.positioning import model_table

from ..errors import RadiofixError, translate_path_errors
from .files import check_output_path, write_atomically
from .model_migrations import FORMAT_VERSION, migrate_model

MAX_UNPACKED_BYTES = 2_000_000_000
_MANIFEST_NAME = "radiofix-model.json"
_ZIP_HEADER_BYTES = 30  # the first member's name follows
_SIGNATURE_BYTES = _ZIP_HEADER_BYTES + len(_MANIFEST_NAME)
# The value of "type" in the manifest for each dataclass. Changing one needs a migration.
_TYPE_NAMES: dict[type, str] = {
    model_types.Model: "model",
    model_types.ReferencePoints: "reference points",
    model_types.RadioMap: "radio map",
    model_types.Trilateration: "trilateration",
    model_types.InputEncoding: "input encoding",
    model_types.KernelRegression: "kernel regression",
    model_types.Layer: "layer",
    model_types.Network: "network",
    model_types.NearestNeighbours: "neighbours",
    model_types.WeightedCentroid: "centroid",
    model_types.Multilateration: "multilateration",
    model_types.Calibration: "calibration",
    model_types.SurveySummary: "survey summary",
    model_types.FilterSettings: "filter",
    model_types.AnchorPosition: "anchor",
    model_types.Room: "room",
    model_types.Obstacle: "obstacle",
    model_types.Structure: "structure",
}
_CLASSES_BY_TYPE_NAME = {type_name: model_class for model_class, type_name in _TYPE_NAMES.items()}
# What zipfile, json, numpy and the dataclasses raise for a corrupt file.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
)


def check_model_output(path: Path) -> None:
    """Raise RadiofixError if a model cannot be written to `path`, or would replace a file that is not a model."""
    check_output_path(path, _MANIFEST_NAME.encode(), "a radiofix model", _ZIP_HEADER_BYTES)


@translate_path_errors
def save_model(model: Model, path: str | Path) -> None:
    """Write `model` to `path` atomically. Raises RadiofixError if `path` exists and is not a model."""
    array_files: dict[str, bytes] = {}

    def encode(value: Any) -> Any:
        if is_dataclass(value):
            members = {field.name: encode(getattr(value, field.name)) for field in fields(value)}
            return {"type": _TYPE_NAMES[type(value)]} | members
        if isinstance(value, np.ndarray):
            name = f"{len(array_files)}.npy"
            array_buffer = io.BytesIO()
            np.save(array_buffer, np.ascontiguousarray(value), allow_pickle=False)
            array_files[name] = array_buffer.getvalue()
            return {"array": name}
        if isinstance(value, tuple):
            return [encode(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    manifest = json.dumps({"format": FORMAT_VERSION, "model": encode(resolve_model(model))}, indent=1).encode()
    zip_buffer = io.BytesIO()
    with zipfile.ZipFile(zip_buffer, "w") as archive:
        for name, data in ({_MANIFEST_NAME: manifest} | array_files).items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)  # no timestamp, so it is reproducible
    check_model_output(Path(path))
    write_atomically(Path(path), zip_buffer.getvalue())


def unwrap_regressor(source: Any) -> Any:
    """Return the final estimator of a scikit-learn search or pipeline, and any other object as it is.

    Raises RadiofixError for a search without a best estimator, and for a pipeline that transforms the readings.
    """
    if hasattr(source, "refit"):
        if not hasattr(source, "best_estimator_"):
            raise RadiofixError(f"fit this {type(source).__name__} first, with refit=True")
        return unwrap_regressor(source.best_estimator_)
    if hasattr(source, "named_steps"):
        for name, step in source.steps[:-1]:
            if step not in (None, "passthrough"):
                raise RadiofixError(f"a tag cannot run the pipeline's step {name!r}; fit the regressor to RSSI in dBm")
        return unwrap_regressor(source.steps[-1][1])
    return source


def resolve_model(source: Any, board: str | Path | None = None) -> Model:
    """Return the Model for a Model, a path, or a fitted radiofix regressor, which is made to fit `board`.

    The regressor may be inside a search or a pipeline. Raises RadiofixError for anything else.
    """
    if isinstance(source, str | Path):
        return load_model(source)
    source = unwrap_regressor(source)
    model = source.to_model(board=board) if hasattr(source, "to_model") else source
    if hasattr(model, "predict"):
        raise RadiofixError(f"a tag cannot run {type(model).__name__}; use GRNN, TCGRNN, RBFN or MLP from radiofix")
    if not isinstance(model, Model):
        raise RadiofixError(f"expected a model or the path of one, and got {type(source).__name__}")
    return model


@translate_path_errors
def load_model(path: str | Path) -> Model:
    """Read, migrate and validate a model file. Raises RadiofixError if it is not a model, or is corrupt or too new."""
    with Path(path).open("rb") as file:
        signature = file.read(_SIGNATURE_BYTES)
        if signature.startswith(model_table.MAGIC):
            _describe_table_file(Path(path))  # a corrupt table is reported as such
            raise RadiofixError(f"{path} is a table exported for a node; name the model that `train` wrote")
        if _MANIFEST_NAME.encode() not in signature:
            suffix = ", or is truncated" if len(signature) < _SIGNATURE_BYTES else ""
            raise RadiofixError(f"{path} is not a radiofix model{suffix}")
        try:
            return _read_archive(path, zipfile.ZipFile(file))
        except validation.InvalidModelError as error:
            raise RadiofixError(f"{path}: the model is corrupt ({error}); train it again") from error
        except _CORRUPTION_ERRORS as error:
            raise RadiofixError(f"{path}: the model is truncated or corrupt; train it again") from error


def _read_archive(path: str | Path, archive: zipfile.ZipFile) -> Model:
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise RadiofixError(f"{path}: unpacks to more than the limit of {MAX_UNPACKED_BYTES // 10**6} MB")
    manifest = json.loads(archive.read(_MANIFEST_NAME))
    if manifest["format"] > FORMAT_VERSION:
        raise RadiofixError(f"{path}: the model has a newer format version; upgrade radiofix")
    migrate_model(manifest["model"], manifest["format"])

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decode, value))
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return np.load(io.BytesIO(archive.read(value["array"])), allow_pickle=False)
        model_class = _CLASSES_BY_TYPE_NAME[value.pop("type")]
        return model_class(**{name: decode(member) for name, member in value.items()})

    model: Model = decode(manifest["model"])
    validation.validate_model(model)
    return model


def describe_model_file(path: Path) -> dict[str, Any]:
    """Return the metadata that `radiofix info` prints for a model or an exported table.

    Raises RadiofixError if the file is neither, or is corrupt.
    """
    with path.open("rb") as file:
        if model_table.MAGIC.startswith(file.read(len(model_table.MAGIC))):
            return _describe_table_file(path)
    model = load_model(path)
    metadata: dict[str, Any] = {"method": model.method, "settings": model.settings or None, "filter": model.filter.kind}
    if model.filter.kind in ("kalman", "ukf"):
        metadata["speed_m_s"] = round(model.filter.speed_m_s, 2)
    metadata |= {"anchors": len(model.anchors), "rooms": len({room.name for room in model.rooms})}
    if not model.is_room_classifier:
        metadata |= {"floors": len(model.floors), "expected_error_m": round(model.calibration.error_m, 3)}
    metadata |= {"simulated": model.simulated, "runs_on_node": can_run_on_node(model)}
    if can_run_on_node(model):
        metadata |= _describe_table(model_table.Table(generate_program(model).table))
    return metadata


def _describe_table(table: model_table.Table) -> dict[str, Any]:
    return {"model_id": f"{table.model_id:08x}", "anchors": table.anchor_count, "table_bytes": len(table.data)}


def _describe_table_file(path: Path) -> dict[str, Any]:
    """Read an exported table with the firmware's reader, which validates it."""
    try:
        return _describe_table(model_table.read_table(str(path)))
    except model_table.TableError as error:
        raise RadiofixError(f"{path}: {error}") from error
