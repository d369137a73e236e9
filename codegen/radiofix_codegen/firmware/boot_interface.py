"""The frozen names through which the flashed loader and a firmware archive call each other.

An update by radio replaces the archive and never the loader, so these names are a stored format and cannot change.
"""

from .sources import ROOT_MODULE

LOADER_MODULE = "loader"  # built into the package's `__init__`, so that a node pays for one module and not two
ROLLBACK_MODULE = "boot.rollback"
LAUNCHER_MODULE = "boot.launcher"
ENTRY_POINTS_MODULE = "boot.entry_points"
DIAGNOSTICS_MODULE = "boot.diagnostics"
LINKED_MODULE_NAME = "linked"  # on a tag, of the module that holds all those that it always loads

# The loader calls `node.run()` and `entries.start_tag()` in the archive, and `trial.choose()` beside itself.
_FROZEN_MODULE_NAMES = {
    LOADER_MODULE: ROOT_MODULE,
    ROLLBACK_MODULE: "trial",
    LAUNCHER_MODULE: "node",
    ENTRY_POINTS_MODULE: "entries",
}
# All that a module in the archive may import from the loader.
LOADER_EXPORTS = frozenset({"Archive", "LARGEST", "POINTER", "forget_index", "load"})
# The functions in an archive that the loader or the host calls by name, by module.
ENTRY_FUNCTIONS = {
    ROLLBACK_MODULE: ("choose",),
    LAUNCHER_MODULE: ("run",),
    ENTRY_POINTS_MODULE: ("start_tag", "self_test"),
    DIAGNOSTICS_MODULE: ("measure_awake", "measure_sleep", "print_sleep_results"),
}


def get_flat_name(module: str) -> str:
    """Return the name that the source module `module` has on a node, where all modules are in one package."""
    return _FROZEN_MODULE_NAMES.get(module, module.rpartition(".")[2])
