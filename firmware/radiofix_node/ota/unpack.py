"""Unpacks the release that is being verified into the inactive directory, or makes it the pending firmware archive."""

import io
import json
import os
import struct
from hashlib import sha256

from ..hal import storage
from ..loader import POINTER, Archive
from ..positioning import odometry
from ..viper import const

ENTRY_HEADER = "<16sI"  # a release is the SHA-256 of its entries, then each file's name, size and contents
_HASH_BYTES = const(32)
_BLOCK_BYTES = const(512)
_S_IFDIR = const(0x4000)
_MODEL_FILES = (
    storage.TABLE,
    storage.KERNEL,
    odometry.KERNEL_FILE,
    storage.TEST_VECTORS,
    storage.ANCHOR_NUMBERS,
    storage.ROOMS,
    storage.ROOM_NAMES,
)
_OTHER_FILES = (storage.SETTINGS, storage.ZONES, storage.APP, storage.DEVICES)


def _is_directory(path: str) -> bool:
    return bool(os.stat(path)[0] & _S_IFDIR)


def _create_parents(path: str) -> None:
    parent = path.rpartition("/")[0]
    if parent and storage.get_size(parent) < 0:
        _create_parents(parent)
        os.mkdir(parent)


def _remove_tree(path: str) -> None:
    if _is_directory(path):
        for name in os.listdir(path):
            _remove_tree(path + "/" + name)
        os.rmdir(path)
    else:
        os.remove(path)


def _copy_tree(source_path: str, target_path: str) -> None:
    if _is_directory(source_path):
        for name in os.listdir(source_path):
            _copy_tree(source_path + "/" + name, target_path + "/" + name)
    else:
        with open(source_path, "rb") as source:
            _copy_to_file(source, storage.get_size(source_path), target_path)


def _copy_to_file(source: "io.IOBase", size: int, path: str) -> None:
    _create_parents(path)
    with open(path, "wb") as target:
        while size > 0:
            target.write(source.read(min(size, _BLOCK_BYTES)))
            size -= _BLOCK_BYTES


def verify_hash() -> None:
    """Raise ValueError if the release's contents do not match its SHA-256."""
    digest = sha256()
    with open(storage.VERIFYING, "rb") as release:
        expected_hash = release.read(_HASH_BYTES)
        while block := release.read(_BLOCK_BYTES):
            digest.update(block)
    if digest.digest() != expected_hash:
        raise ValueError("release is truncated or corrupt")


def is_firmware_archive() -> bool:
    """Return whether the release is a firmware archive, which has a zero byte where others start a file name."""
    with open(storage.VERIFYING, "rb") as release:
        return release.read(_HASH_BYTES + 1)[-1] == 0


def stage_firmware() -> None:
    """Make the release the pending firmware archive, which the next boot runs."""
    archive = Archive(storage.VERIFYING)
    timeout_s = archive.index()["trial_s"]
    archive.file.close()
    active_path = storage.read_text(POINTER).split(" ")[storage.POINTER_ACTIVE]
    pending_path = storage.OTHER_ARCHIVE if active_path == storage.ARCHIVE else storage.ARCHIVE
    os.rename(storage.VERIFYING, pending_path)
    storage.write_text(POINTER, "%s %s %d" % (active_path, pending_path, timeout_s))


def unpack_release(active_directory: str) -> str:
    """Unpack the release into the other directory, and return that. Raises ValueError for an unknown file name."""
    directory = "b" if active_directory == "a" else "a"
    if storage.get_size(directory) >= 0:
        _remove_tree(directory)
    with open(storage.VERIFYING, "rb") as release:
        release.seek(_HASH_BYTES)
        while header := release.read(struct.calcsize(ENTRY_HEADER)):
            padded_name, size = struct.unpack(ENTRY_HEADER, header)
            name = padded_name.rstrip(b"\0").decode()
            if name == storage.APP_DIRECTORY:  # the contents start with a line that has the file's path
                path_line = release.readline()
                size -= len(path_line)
                name = path_line[:-1].decode()
            elif name not in _MODEL_FILES + _OTHER_FILES:
                raise ValueError("release has an unknown file: " + name)
            _copy_to_file(release, size, directory + "/" + name)
    if active_directory:
        _inherit_files(active_directory + "/", directory + "/")
    return directory


def _inherit_files(old_prefix: str, new_prefix: str) -> None:
    """Copy the active release's app and model to a new release that lacks them."""
    names: "tuple[str, ...]" = ()
    if storage.get_size(new_prefix + storage.APP) < 0:
        names = (storage.APP, storage.APP_DIRECTORY)
    if storage.get_size(new_prefix + storage.TABLE) < 0:
        names += _MODEL_FILES
        has_old_model = storage.get_size(old_prefix + storage.TABLE) > 0
        if has_old_model and storage.get_size(old_prefix + storage.ANCHOR_NUMBERS) < 0:
            old_settings = json.loads(storage.read_text(old_prefix + storage.SETTINGS))  # format 1 has the numbers here
            storage.write_text(new_prefix + storage.ANCHOR_NUMBERS, json.dumps(old_settings["anchors"]))
    for name in names:
        if storage.get_size(old_prefix + name) >= 0 and storage.get_size(new_prefix + name) < 0:
            _copy_tree(old_prefix + name, new_prefix + name)
