"""The undo and redo stacks of a survey file, stored as JSON beside it."""

import logging
import uuid
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from ..io.files import write_atomically

log = logging.getLogger(__name__)
MAX_OPERATIONS = 100  # bounds the JSON file, which every operation rewrites


class Operation(BaseModel):
    """One change to a survey file, as the keys of the scans that it added and removed."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    description: str
    added: list[str]
    removed: list[str]


class UndoHistory(BaseModel):
    """Two stacks of operations, each with its top last."""

    undo_stack: list[Operation] = []
    redo_stack: list[Operation] = []

    @classmethod
    def load(cls, path: Path) -> UndoHistory:
        """Read the history at `path`. A missing or damaged file gives an empty history."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            log.warning("%s is damaged, so earlier changes cannot be undone; the survey itself is intact", path)
            return cls()

    def save(self, path: Path) -> None:
        """Write the history to `path` atomically."""
        write_atomically(path, self.model_dump_json().encode())

    def push(self, operation: Operation) -> None:
        """Add a new operation, and clear the redo stack. The oldest operation is dropped beyond MAX_OPERATIONS."""
        self.undo_stack = [*self.undo_stack, operation][-MAX_OPERATIONS:]
        self.redo_stack = []

    def drop_inapplicable(self, active_keys: set[str], archived_keys: set[str]) -> None:
        """Pop operations until the top of each stack agrees with the scans in the survey file and in its archive.

        They disagree after a crash between two writes, and after the user has edited either file.
        """
        restorable_keys = archived_keys - active_keys

        def can_swap(outgoing_keys: list[str], incoming_keys: list[str]) -> bool:
            return active_keys.issuperset(outgoing_keys) and restorable_keys.issuperset(incoming_keys)

        while self.undo_stack and not can_swap(self.undo_stack[-1].added, self.undo_stack[-1].removed):
            self.undo_stack.pop()
        while self.redo_stack and not can_swap(self.redo_stack[-1].removed, self.redo_stack[-1].added):
            self.redo_stack.pop()
