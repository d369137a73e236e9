"""Stores every model that was deployed to a site, in order, so that each change can be listed and undone."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from radiofix_codegen.generate import generate_program
from radiofix_codegen.model.model_types import Model
from radiofix_node.positioning.model_table import Table

from ..errors import RadiofixError
from ..io.files import write_atomically
from ..io.model_file import load_model, save_model

MODELS_DIRECTORY = "models"
type Author = Literal["user", "healing"]


class RecordedFault(NamedTuple):
    """A fault that a change corrected. It is stored as a JSON array, and `description` is for display only."""

    anchor: str
    kind: str
    description: str


class ModelChange(BaseModel):
    """One model that was deployed at the wall-clock time `t`, in seconds. `what` is for display only."""

    t: float
    by: Author
    what: str
    model_id: int
    faults: list[RecordedFault] = []
    undone: bool = False


_CHANGE_LIST = TypeAdapter(list[ModelChange])


def compute_model_id(model: Model) -> int:
    """Return the id under which a tag reports `model`, which is that of its generated table."""
    return Table(generate_program(model).table).model_id


class ModelHistory:
    """The model files in a site's `models` directory, and the list of changes in its changes.json."""

    def __init__(self, data_directory: Path, for_devices: bool = False) -> None:
        """`for_devices` selects the separate history of a site whose devices have their own model."""
        self._directory = data_directory / MODELS_DIRECTORY / ("devices" if for_devices else "")
        self.path = self._directory / "changes.json"
        self._current_ids: dict[Path, int] = {}

    def read_changes(self) -> list[ModelChange]:
        """Return every change, oldest first. Raises RadiofixError if the file is damaged."""
        try:
            return _CHANGE_LIST.validate_json(self.path.read_bytes()) if self.path.exists() else []
        except ValidationError as error:
            raise RadiofixError(f"{self.path} is damaged; repair or remove it") from error

    def _write_changes(self, changes: list[ModelChange]) -> None:
        write_atomically(self.path, _CHANGE_LIST.dump_json(changes, indent=1))

    def get_model_path(self, change: ModelChange) -> Path:
        """Return the file of the model that `change` deployed."""
        return self._directory / f"{change.model_id:08x}.model"

    def get_model_ids(self, *changes: ModelChange) -> set[int]:
        """Return every id under which a tag may report the models of `changes`.

        An id covers the generated kernel, so a model that an earlier version recorded has a second id in this one.
        """
        paths = [path for path in map(self.get_model_path, changes) if path.exists()]
        for path in set(paths) - self._current_ids.keys():
            with contextlib.suppress(RadiofixError):  # a damaged earlier model must not stop the current one's use
                self._current_ids[path] = compute_model_id(load_model(path))
        current_ids = {self._current_ids[path] for path in paths if path in self._current_ids}
        return current_ids | {change.model_id for change in changes}

    def get_latest_change(self) -> ModelChange | None:
        """Return the newest change that was not undone, or None."""
        return next((change for change in reversed(self.read_changes()) if not change.undone), None)

    def load_current_model(self) -> Model | None:
        """Load the model of the latest change, or return None. Raises RadiofixError if its file is invalid."""
        change = self.get_latest_change()
        return load_model(self.get_model_path(change)) if change else None

    def add_model(
        self,
        model: Model,
        description: str,
        by: Author = "user",
        *,
        t: float | None = None,
        faults: Sequence[tuple[str, str, str]] = (),
    ) -> None:
        """Save `model`, and record a change at Unix time `t`, or now, unless it is the current model already."""
        time_s = time.time() if t is None else t
        recorded_faults = [RecordedFault(*fault) for fault in faults]
        change = ModelChange(
            t=time_s, by=by, what=description, model_id=compute_model_id(model), faults=recorded_faults
        )
        save_model(model, self.get_model_path(change))
        latest_change = self.get_latest_change()
        if not latest_change or change.model_id not in self.get_model_ids(latest_change):
            self._write_changes([*self.read_changes(), change])

    def undo_latest_change(self) -> ModelChange:
        """Mark the latest change as undone, and return it. Raises RadiofixError if it is the only one."""
        changes = self.read_changes()
        active_changes = [change for change in changes if not change.undone]
        if len(active_changes) < 2:
            raise RadiofixError("there is no earlier model to restore")
        active_changes[-1].undone = True
        self._write_changes(changes)
        return active_changes[-1]
