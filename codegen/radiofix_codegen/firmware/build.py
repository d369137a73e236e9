"""Select the firmware modules that a node needs, and compile them."""

from collections.abc import Collection, Iterable
from functools import cache

from radiofix_node.protocol import messages

from .. import FIRMWARE_DIRECTORY
from ..mpy import compile_mpy
from .boot_interface import (
    DIAGNOSTICS_MODULE,
    ENTRY_POINTS_MODULE,
    LAUNCHER_MODULE,
    LOADER_EXPORTS,
    LOADER_MODULE,
    ROLLBACK_MODULE,
    get_flat_name,
)
from .flatten import FlatModule, flatten_module
from .linker import link_modules
from .minify import minify_modules
from .sources import PACKAGE, ROOT_MODULE, BuildError, FirmwareSources

ROLE_MODULES = {
    "advertiser": "roles.advertiser",
    "anchor": "roles.anchor",
    "gateway": "roles.gateway",
    "listener": "roles.listener",
    "meter": "roles.meter",
    "tag": "roles.tag.tag_role",
}
SCANNER_MODULES = {"ble": "scanning.ble_scanner", "espnow": "scanning.espnow_scanner", "wifi": "scanning.wifi_scanner"}
# A node imports one module of each of these sets, in a function, and its archive holds no other.
_ALTERNATIVE_MODULES = {*ROLE_MODULES.values(), *SCANNER_MODULES.values()}
_FLASHED_MODULES = {ROOT_MODULE, LOADER_MODULE, ROLLBACK_MODULE}
_PUBLIC_MODULES = {"tracker", "roles.tag.user_api"}
_PUBLIC_ATTRIBUTES = {"time_ms"}  # a user's program reads these, and minifying would rename them
_BLE_ROLES = ("advertiser", "listener")
# A tag loads these at every start, or soon after. They are linked, with its scanner and all that they import.
_LINKED_TAG_MODULES = (
    "boot.startup",
    "hal.hardware",
    "hal.espnow_radio",
    "network.radio_uplink",
    "roles.commands",
    ROLE_MODULES["tag"],
)


@cache
def load_sources() -> FirmwareSources:
    """Return the firmware's parsed sources. Raises BuildError if two modules would have one name on a node."""
    sources = FirmwareSources(FIRMWARE_DIRECTORY)
    modules_by_flat_name: dict[str, str] = {}
    for module in sorted(sources.texts.keys() - {LOADER_MODULE}):
        flat_name = get_flat_name(module)
        if (other_module := modules_by_flat_name.setdefault(flat_name, module)) != module:
            raise BuildError(f"{module} and {other_module} would both be named {flat_name} on a node")
    return sources


def get_build_id() -> str:
    """Return the id of the firmware that this host installs."""
    return load_sources().build_id


_flatten_once = cache(flatten_module)


def build_node_modules(role: str, radio: str, march: str | None) -> dict[str, bytes]:
    """Return the minified modules of a node with `role` on a site that uses `radio`, as `build_modules` does.

    A tag's compiled modules are linked and have no line numbers, since it restarts often and its model needs the heap.
    """
    entry_modules = [ROLLBACK_MODULE, LAUNCHER_MODULE, ENTRY_POINTS_MODULE, ROLE_MODULES[role]]
    if role != "tag":
        return build_modules(entry_modules, march, minify=True, packs_heap=role in _BLE_ROLES)
    entry_modules += [DIAGNOSTICS_MODULE, SCANNER_MODULES[radio]]
    uses_ble = radio == "ble"
    # A BLE tag needs the heap more than a fast start, so it loads the module for its saved state only to use it.
    linked_modules = [
        *_LINKED_TAG_MODULES,
        SCANNER_MODULES[radio],
        "hal.peripherals" if uses_ble else "roles.tag.saved_state",
    ]
    return build_modules(
        entry_modules,
        march,
        minify=True,
        line_numbers=False,
        linked_modules=linked_modules if march else (),
        packs_heap=radio != "espnow",  # a Wi-Fi tag has larger buffers, and its scan far outlasts its start
    )


def _sort_by_imports(roots: Iterable[str], modules: dict[str, FlatModule]) -> list[str]:
    """Return `roots` and all that they import at module level, each after its imports. The loader is left out."""
    ordered: list[str] = []
    for module in roots:
        if module != LOADER_MODULE:
            ordered += [*_sort_by_imports(sorted(modules[module].eager_imports), modules), module]
    return list(dict.fromkeys(ordered))


def build_modules(
    entry_modules: Collection[str],
    march: str | None,
    minify: bool = False,
    line_numbers: bool = True,
    linked_modules: Collection[str] = (),
    packs_heap: bool = False,
) -> dict[str, bytes]:
    """Return `entry_modules`, the loader and all that they import, by their file names in the node's package.

    They are compiled for mpy-cross's architecture `march`. With None they stay source, for a virtual node on CPython.
    `minify` renames variables and attributes, and `line_numbers=False` leaves out line numbers; both save heap.
    `linked_modules`, and all that they import at module level, become one module.
    `packs_heap` makes the start collect garbage more often, so that the heap is less fragmented.
    Raises BuildError for an import that cannot be resolved.
    """
    sources = load_sources()
    modules: dict[str, FlatModule] = {}
    pending = [ROOT_MODULE, LOADER_MODULE, *entry_modules]
    for module in pending:
        if module not in modules:
            flat = modules[module] = _flatten_once(sources, module, march is not None)
            pending += sorted(flat.eager_imports)
            if module != ROOT_MODULE:  # an exported tracker has the loader, and no firmware for it to start
                pending += sorted(flat.deferred_imports - _ALTERNATIVE_MODULES)

    texts = {module: flat.text.replace(messages.BUILD, sources.build_id) for module, flat in modules.items()}
    if LAUNCHER_MODULE in texts:
        placeholder = str(sources.get_constants(LAUNCHER_MODULE)["HEAP_MODE"])
        texts[LAUNCHER_MODULE] = texts[LAUNCHER_MODULE].replace(placeholder, "packed" if packs_heap else "normal")
    if minify:
        # The flashed modules are left out, since a node may have those of another build.
        archived = {module: text for module, text in texts.items() if module not in _FLASHED_MODULES}
        texts |= minify_modules(archived, _PUBLIC_MODULES, LOADER_EXPORTS | _PUBLIC_ATTRIBUTES)
    texts[ROOT_MODULE] = texts.pop(LOADER_MODULE) + texts[ROOT_MODULE]
    texts = {get_flat_name(module): text for module, text in texts.items()}
    if linked_modules:
        texts = link_modules(texts, list(map(get_flat_name, _sort_by_imports(linked_modules, modules))))

    files = {}
    for name, text in texts.items():
        if march:
            # A traceback shows the module's name in place of a file name, since the node has interned that already.
            source_name = PACKAGE if name == ROOT_MODULE else f"{PACKAGE}.{name}"
            files[f"{name}.mpy"] = compile_mpy(text, march, source_name, line_numbers)
        else:
            files[f"{name}.py"] = text.encode()
    return files
