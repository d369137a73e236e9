"""One module for each value of `--method`, each with `fit(data: TrainingData, max_bytes: int) -> FitResult`.

`SETTINGS`, where a module has it, names the fields of `data.settings` that the method uses, besides `seed`.
A method that runs only on the host ignores `max_bytes`.
"""

import pkgutil


def list_method_names() -> list[str]:
    """Return the methods' names in alphabetical order, without importing them."""
    return sorted(module.name for module in pkgutil.iter_modules(__path__))
