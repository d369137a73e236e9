"""The undo history of a site file. An operation is one atomic write, and repeating its request has no effect."""

import hashlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import RadiofixError
from ..io.files import write_atomically
from .document import SiteDocument
from .site import Site
from .site_file import edit_site, load_site

MAX_UNDO_DEPTH = 100  # each operation holds two copies of a file of at most 1 MB; the oldest is dropped


@dataclass(frozen=True)
class Operation:
    """One change to the site file. `id` is the idempotency key of the request that made it."""

    id: str
    description: str
    floor: int
    content_before: bytes
    content_after: bytes


class EditHistory:
    """Applies, undoes and redoes operations on the file of `site`, and keeps `site` equal to the file.

    Undo restores the whole file. A change by another program therefore clears the history, so that it is never
    overwritten.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._content = b""
        self._floor_by_id: dict[str, int] = {}  # of every operation that was ever applied
        self.undo_stack: deque[Operation] = deque(maxlen=MAX_UNDO_DEPTH)
        self.redo_stack: deque[Operation] = deque(maxlen=MAX_UNDO_DEPTH)
        self.reload_if_changed()

    @property
    def revision(self) -> str:
        """A hash of the file's content."""
        return hashlib.sha256(self._content).hexdigest()[:16]

    def reload_if_changed(self) -> bool:
        """Load the file if another program has changed it, and return whether one has.

        Raises RadiofixError if the file is not a valid site, and OSError if it cannot be read.
        """
        content = self._site.path.read_bytes()
        if content == self._content:
            return False
        self._site.update_from(load_site(self._site.path))
        self._content = content
        self.undo_stack.clear()
        self.redo_stack.clear()
        return True

    def apply(self, operation_id: str, revision: str, change: Callable[[SiteDocument], tuple[str, int]]) -> int:
        """Save the result of `change`, unless `operation_id` was applied before. Return the floor that it changed.

        `change` edits the document, and returns a description and a floor number. Raises RadiofixError, with the file
        unchanged, if `revision` is not the file's or the result is not a valid site.
        """
        if operation_id in self._floor_by_id:
            return self._floor_by_id[operation_id]
        self.reload_if_changed()
        if revision != self.revision:
            raise RadiofixError("The site was changed elsewhere, so this was not saved. Check the page and try again.")
        with edit_site(self._site) as document:
            description, floor = change(document)
        content_before, self._content = self._content, self._site.path.read_bytes()
        self._floor_by_id[operation_id] = floor
        if self._content != content_before:
            self.undo_stack.append(Operation(operation_id, description, floor, content_before, self._content))
            self.redo_stack.clear()
        return floor

    def undo(self, operation_id: str) -> int:
        """Undo the newest operation, which must be `operation_id`, and return its floor. Raises RadiofixError."""
        return self._move_operation(operation_id, is_undo=True)

    def redo(self, operation_id: str) -> int:
        """Redo the last undone operation, which must be `operation_id`, and return its floor. Raises RadiofixError."""
        return self._move_operation(operation_id, is_undo=False)

    def _move_operation(self, operation_id: str, is_undo: bool) -> int:
        source, target = (self.undo_stack, self.redo_stack) if is_undo else (self.redo_stack, self.undo_stack)
        self.reload_if_changed()
        if any(operation.id == operation_id for operation in target):  # a repeated request
            return self._floor_by_id[operation_id]
        if not source or source[-1].id != operation_id:
            raise RadiofixError(f"The site was changed elsewhere, so nothing was {'undone' if is_undo else 'redone'}.")
        operation = source[-1]
        content = operation.content_before if is_undo else operation.content_after
        write_atomically(self._site.path, content)
        self._content = content
        self._site.update_from(load_site(self._site.path))
        target.append(source.pop())
        return operation.floor
