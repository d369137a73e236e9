"""Turns a board into a node of the site: installs MicroPython, the firmware, an identity and a release."""

import contextlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from radiofix_codegen import FIRMWARE_DIRECTORY
from radiofix_codegen.firmware.build import get_build_id
from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import Model
from radiofix_node import POINTER
from radiofix_node.hal import storage
from radiofix_node.protocol import messages

from ..errors import RadiofixError, format_names
from ..gateway import ports
from ..log.fix_log import LOG_FILE
from ..site import Site, add_tag
from ..site.boards import Board, load_all_boards
from ..site.model_compatibility import check_model_compatibility
from ..site.model_history import ModelHistory
from ..site.node_registry import NodeRegistry, create_registry_lock
from ..site.operations import record_gateway
from ..site.site import SAFE_TXPOWER_DBM
from ..site.site_file import check_new_name, record_txpower
from . import micropython_images, node_files, queue_backup
from .app_bundle import App
from .repl import BoardInfo, NoResponseError, Repl, open_repl
from .rom_loader import RomLoader
lazy from ..training.unsupervised.learn import build_initial_model

log = logging.getLogger(__name__)
Confirm = Callable[[str], None]  # raises unless the user agrees
_MIN_MICROPYTHON_VERSION = (1, 29)
_MAX_WAKE_TIMEOUT_S = 15.0  # a tag that sleeps for longer is reset
_PING_RESULT_TEXTS = {
    "answered": ", and an anchor answered it",
    "alone": ", with no anchor in reach to prove that it sends",
}
_RELEASED_MAIN_SCRIPTS = (  # the main.py of each earlier version, without comments
    ["import gc", "gc.threshold(3000)", "from radiofix_node.node import run", "run()"],
    ["import gc", "gc.threshold(12000)", "import radiofix_node", "radiofix_node.run()"],
)


@dataclass(frozen=True)
class FlashRequest:
    """The options of one `radiofix flash`."""

    role: str
    name: str | None = None
    model: Model | None = None
    image: Path | None = None  # a MicroPython image to install, even if the board's own is supported
    app: App | None = None
    skip_existing_tags: bool = False  # a tag that wakes on its USB port looks like a newly connected board


def get_wake_timeout_s(site: Site) -> float:
    """Return how many seconds to wait for a sleeping tag to wake."""
    return min(site.max_interval_s + 1, _MAX_WAKE_TIMEOUT_S)


def read_identity(repl: Repl) -> dict[str, Any]:
    """Return the board's identity, or an empty dict if it has no valid one."""
    try:
        identity = json.loads(repl.read_text(storage.IDENTITY))
    except ValueError:
        return {}
    return identity if isinstance(identity, dict) and {"role", "number", "key"} <= identity.keys() else {}


def read_site_identity(repl: Repl, board_info: BoardInfo, site: Site) -> dict[str, Any]:
    """Return the board's identity. Raises RadiofixError unless it is a node of `site` with this firmware build."""
    identity = read_identity(repl)
    if identity.get("key") != site.load_key().hex():
        raise RadiofixError(f"the board on {repl.device_name} is not a node of this site; run `radiofix flash` first")
    if board_info.march:
        archive_path = repl.read_text(POINTER).split(" ")[0] or POINTER
        if get_build_id() not in repl.read_text(archive_path):
            raise RadiofixError(f"the board on {repl.device_name} runs other firmware; run `radiofix flash` first")
    return identity


def _identify_board(board_info: BoardInfo) -> Board | None:
    """Return the board definition, or None if the board's MicroPython cannot run the kernels."""
    can_load_kernels = board_info.march or not board_info.mpy  # a virtual board on CPython has no .mpy version
    if board_info.version < _MIN_MICROPYTHON_VERSION or not can_load_kernels:
        return None
    image_name = board_info.build.split("-")[0]
    return next((board for board in load_all_boards() if board.image == image_name), None)


def _describe_foreign_data(repl: Repl, board_info: BoardInfo, key: bytes, will_erase: bool) -> str:
    """Describe the data that flashing would destroy, or return an empty string if there is none.

    A node of this site keeps the user's files unless `will_erase` is true.
    """
    identity = read_identity(repl)
    if identity and identity["key"] not in ("", key.hex()):
        return "a node of another radiofix site"
    has_radiofix = bool(identity) or node_files.PACKAGE_DIRECTORY in board_info.files
    foreign_paths = [path for path in board_info.files if not path.endswith("/")]
    if has_radiofix:
        foreign_paths = [path for path in foreign_paths if not node_files.is_radiofix_path(path)]
        if _find_main_backup_name(repl, board_info):
            foreign_paths.append("main.py")
    if all(line.startswith("#") or not line.strip() for line in repl.read_text("boot.py").splitlines()):
        foreign_paths = [path for path in foreign_paths if path != "boot.py"]  # MicroPython's default has no code
    if not foreign_paths or (has_radiofix and not will_erase):
        return ""
    return f"other files ({format_names(foreign_paths)})"


def flash_board(site: Site, port: str, request: FlashRequest, confirm: Confirm) -> str:
    """Provision the board at `port`, installing MicroPython if necessary, and return a one-line summary.

    Calls `confirm` before any data is destroyed. Raises RadiofixError if a step or the node's self-test fails.
    """
    key = site.load_key()
    if request.app is not None and request.role != "tag":
        raise RadiofixError(f"only a tag runs an app, and --role is {request.role}")
    if request.name and request.role != "meter":
        check_new_name(request.name)
        _find_node_number(site, request.role, request.name)  # rejects a wrong name before the port is opened
    # A tag that is reset, rather than interrupted while awake, loses the fixes in its RAM.
    timeout_s = get_wake_timeout_s(site) if request.role == "tag" and site.tags else 1
    was_inspected = False
    with contextlib.suppress(NoResponseError), open_repl(port, timeout_s) as repl:
        board_info = repl.read_board_info()
        was_inspected = True
        identity = read_identity(repl)
        is_site_node = identity.get("key") == key.hex()
        if request.skip_existing_tags and is_site_node and identity["role"] == "tag" and request.role != "tag":
            return f"{site.node_names.get(identity['number'], 'This board')} is a tag already, and is left as it is"
        board = None if request.image else _identify_board(board_info)
        if foreign_data := _describe_foreign_data(repl, board_info, key, will_erase=not board):
            confirm(f"The board on {port} holds {foreign_data}. Erase it?")
        if board:
            return _provision_board(site, repl, board_info, board, request, confirm, erase=bool(foreign_data))
        if is_site_node:
            data_directory = site.get_data_directory(ports.is_simulated(port, site))
            queue_backup.save_queue(repl, board_info.files, data_directory, identity["number"])
    return _install_and_provision(site, port, request, confirm, was_inspected)


def _install_and_provision(site: Site, port: str, request: FlashRequest, confirm: Confirm, was_inspected: bool) -> str:
    """Erase the board, install MicroPython and provision it. `was_inspected` means that its files were checked."""
    loader = RomLoader(port)
    board = loader.identify_board()
    if request.image:
        image = micropython_images.check_image_file(request.image, board)
    else:
        image = micropython_images.fetch_official_image(board)
    if not was_inspected and not loader.is_blank():
        confirm(f"The board on {port} holds firmware that is not MicroPython, or does not answer. Erase it?")
    log.info("Installing MicroPython on the %s", board.chip)
    loader.install_image(board, image)
    log.info("Installed; waiting for it to start")
    with open_repl(loader.port, is_restarting=True) as repl:
        board_info = repl.read_board_info()
        if board_info.version < _MIN_MICROPYTHON_VERSION or not board_info.march:
            version = ".".join(map(str, board_info.version))
            raise RadiofixError(
                f"{image} is MicroPython {version}; radiofix needs 1.29 or a later release"
                " that loads machine code in .mpy format 6.3; name such an image with --firmware"
            )
        return _provision_board(site, repl, board_info, board, request, confirm, erase=False)


def _find_node_number(site: Site, role: str, name: str) -> int | None:
    """Return the number of the node `name`, or None for a new tag. Raises RadiofixError if it cannot have `role`."""
    if role == "tag" and normalise_anchor_name(name) not in map(normalise_anchor_name, site.node_names.values()):
        return None
    number = site.get_node_number(name)
    if (number > messages.MAX_ANCHOR) != (role == "tag"):
        raise RadiofixError(
            f"{name!r} is {'an anchor' if role == 'tag' else 'a tag'} in site.toml; give another --name or --role"
        )
    return number


def _list_statements(script: str) -> list[str]:
    """Return the lines of `script` without comments and blank lines."""
    return [statement for line in script.splitlines() if (statement := line.partition("#")[0].strip())]


def _find_main_backup_name(repl: Repl, board_info: BoardInfo) -> str:
    """Return an unused file name for the user's main.py, or an empty string if main.py is not the user's."""
    statements = _list_statements(repl.read_text("main.py"))
    current_statements = _list_statements((FIRMWARE_DIRECTORY / "main.py").read_text(encoding="utf-8"))
    if not statements or statements in (current_statements, *_RELEASED_MAIN_SCRIPTS):
        return ""
    return next(name for index in count(1) if (name := f"main-{index}.py") not in board_info.files)


def _select_site_model(site: Site, history: ModelHistory, is_simulated: bool) -> Model | None:
    """Return the site's current model, or else an initial model. Log a warning and return None if neither is usable."""
    log_path = site.get_data_directory(is_simulated) / LOG_FILE
    try:
        model = history.load_current_model() or build_initial_model(site.get_measured_anchors(), log_path)
        check_model_compatibility(site, model, is_simulated)
    except RadiofixError as error:
        log.warning("The tag gets no model: %s", error)
        return None
    return model


def _choose_node(
    site: Site, registry: NodeRegistry, chip_id: str, request: FlashRequest, confirm: Confirm
) -> tuple[str, int]:
    """Return the name and number for the board `chip_id`. A new tag is added to the site file."""
    role = request.role
    name = "meter" if role == "meter" else request.name or registry.suggest_name(role, chip_id)
    previous_name = site.node_names.get(registry.number_by_chip_id.get(chip_id, 0))
    if previous_name and normalise_anchor_name(previous_name) != normalise_anchor_name(name):
        confirm(f"This board is {previous_name!r} now. Make it {name!r} instead?")
    if role == "meter":
        return name, messages.MAX_NODE
    number = _find_node_number(site, role, name) or add_tag(site, name)
    if registry.is_assigned_to_other_board(number, chip_id):
        confirm(f"Another board is {name!r} already, and must never be switched on again as that. Replace it?")
    if role == "gateway" and number in site.ble_anchor_numbers:
        hint = "remove `listen` from" if number in site.listener_numbers else "set `relay = true` for"
        raise RadiofixError(f"a gateway cannot use BLE; {hint} {name!r} in site.toml, or choose another with --name")
    return name, number


def _remove_old_files(repl: Repl, paths: list[str], erase: bool, remove_queue: bool) -> None:
    """Remove the old firmware among `paths`, or all of them if `erase` is true."""
    replaced_paths = ("main.py", POINTER, storage.ARCHIVE, storage.OTHER_ARCHIVE, storage.VERIFYING)
    # main.py is removed first and written last, so that an interrupted board boots to its REPL.
    for path in sorted(paths, key=lambda path: path != "main.py"):
        is_in_package = path.startswith(node_files.PACKAGE_DIRECTORY) and path != node_files.PACKAGE_DIRECTORY
        if erase or is_in_package or path in replaced_paths or (remove_queue and queue_backup.is_queue_path(path)):
            repl.remove_path(path)


def _describe_self_test(site: Site, name: str, ping_result: str) -> str:
    """Describe a passed self-test. Raises RadiofixError if the node receives anchors but none receives it."""
    if ping_result == "unanswered":
        hint = "try another board"
        if site.txpower_dbm > SAFE_TXPOWER_DBM:
            hint = f"set txpower_dbm = {SAFE_TXPOWER_DBM}, flash every board again, and make a new model"
        raise RadiofixError(f"{name} is flashed and receives the site's anchors, but none receives it; {hint}")
    return f"self-test passed{_PING_RESULT_TEXTS.get(ping_result, '')}"


def _provision_board(
    site: Site, repl: Repl, board_info: BoardInfo, board: Board, request: FlashRequest, confirm: Confirm, erase: bool
) -> str:
    """Register a board that runs MicroPython, copy its files, run its self-test, and return a one-line summary."""
    role = request.role
    is_simulated = ports.is_simulated(str(repl.device_name), site)
    data_directory = site.get_data_directory(is_simulated)
    history = ModelHistory(data_directory)
    model = None
    if role == "tag":
        if model := request.model:
            check_model_compatibility(site, model, is_simulated)
        elif erase or f"{repl.read_text(storage.CURRENT_RELEASE)}/{storage.TABLE}" not in board_info.files:
            model = _select_site_model(site, history, is_simulated)
        node_files.check_tag_support(site, board, model, board_info.march)  # before a new tag is added to the site file
    main_backup = "" if erase else _find_main_backup_name(repl, board_info)
    if main_backup and role != "tag":
        confirm(f"This board has a main.py of your own, and {role}s need radiofix's. Move yours to {main_backup}?")
    previous_identity = read_identity(repl)
    is_site_node = previous_identity.get("key") == site.load_key().hex()
    chip_id = board_info.unique_id.hex()
    with create_registry_lock(site, is_simulated):
        record_txpower(site, previous_identity["txpower_dbm"] if is_site_node else site.txpower_dbm)
        registry = NodeRegistry(site, is_simulated)
        name, number = _choose_node(site, registry, chip_id, request, confirm)
        identity = node_files.build_identity(site, site.load_key(), role, number, board)
        release_files = node_files.build_release_files(site, identity, model, board_info.march, request.app)
        record_gateway(site, number, role == "gateway")
        registry.assign_number(chip_id, number)  # last, so that an error leaves the number free
    previous_boot_count = 0 if erase else int(repl.read_text(storage.BOOT_COUNT) or 0)
    is_same_node = all(previous_identity.get(field) == identity[field] for field in ("key", "role", "number"))
    if not is_same_node:
        repl.exec("machine.RTC().memory(b'')")  # the saved fixes belong to another node

    log.info("Copying the firmware for %s", name)
    old_paths = list(board_info.files)
    if main_backup:
        repl.rename_file("main.py", main_backup)
        old_paths.remove("main.py")
    _remove_old_files(repl, old_paths, erase, remove_queue=is_site_node and not is_same_node)
    files = node_files.build_firmware_files(identity, board_info.march)
    main_script = files.pop("main.py")
    files[storage.BOOT_COUNT] = node_files.encode_boot_count(previous_boot_count)
    files[storage.IDENTITY] = json.dumps(identity).encode()
    for path, data in files.items():
        repl.write_file(path, data)
    queue_backup.restore_queue(repl, data_directory, number)
    ping_result = repl.install_release(node_files.pack_release(release_files))
    anchors = [anchor for anchor in site.positioned_anchors if anchor.number == number]
    notes = [f"it belongs at x = {anchor.x:g}, y = {anchor.y:g}" for anchor in anchors]
    if main_backup and role == "tag" and request.app is None:
        repl.rename_file(main_backup, "main.py")
        notes.append("your own main.py is kept")
    else:
        repl.write_file("main.py", main_script)
        if main_backup:
            notes.append(f"your main.py is now {main_backup}")
    if model and (request.model or not history.get_latest_change()):
        history.add_model(model, f"flashed on {name}")
    return "; ".join([f"{name}: {role} on {board.chip}, {_describe_self_test(site, name, ping_result)}", *notes])
