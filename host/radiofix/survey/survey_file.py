"""A survey on disk: a CSV file with one reading a row, changed by atomic operations that can be undone.

Scans that an operation removes move to the archive, NAME.replaced.csv, and the undo history is NAME.undo.json.
An operation commits when the survey file is renamed into place. The archive and the history are written around that
rename in an order that loses no scan if the process is killed between any two writes.
"""

import contextlib
import csv
import io
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_node.protocol import messages

from ..errors import RadiofixError
from ..io.files import escape_formula, write_atomically
from ..io.readers.packets import ANCHOR_HISTORY_COLUMNS
from ..log.records import Fix
from ..site import Site
from .labels import Label, Point, RoomLabel, describe_label
from .undo_history import Operation, UndoHistory

log = logging.getLogger(__name__)
type _Row = list[str]
type _ScanTable = dict[str, list[_Row]]  # each scan's rows by its key, which is its cells in _KEY_COLUMNS
_KEY_COLUMNS = ["scan", "run", "t"]
_SCAN_INDEX = 0
_RUN_INDEX = 1
_LABEL_INDEX = len(_KEY_COLUMNS)  # of the label's first column
_SIMULATED_INDEX = -1
_PROVENANCE_COLUMNS = [*ANCHOR_HISTORY_COLUMNS, "simulated"]  # a file of format 1 lacks these


def _group_by_scan(rows: Iterable[_Row]) -> _ScanTable:
    table: _ScanTable = {}
    for row in rows:
        table.setdefault(",".join(row[:_LABEL_INDEX]), []).append(row)
    return table


def _get_scan_number(rows: list[_Row]) -> int:
    return int(rows[0][_SCAN_INDEX])


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return escape_formula(value)
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


class SurveyFile:
    """A survey of reference points, or of rooms if `by_room`. Each row also has its anchor's position at the time.

    `scan_counts` counts the scans of each label. The constructor creates the file if there is none. It raises
    RadiofixError if the file has other columns, or if its scans are real and `simulated` is set, or the reverse.
    """

    def __init__(self, path: Path, site: Site, simulated: bool = False, by_room: bool = False) -> None:
        self.path = path
        self.by_room = by_room
        self.scan_counts: Counter[Label] = Counter()
        self._site = site
        self._is_simulated = simulated
        self._simulated_cell = "1" if simulated else ""
        self._archive_path = path.with_name(f"{path.stem}.replaced.csv")
        self._history_path = path.with_name(f"{path.stem}.undo.json")
        self._lock = FileLock(path.with_name(f".{path.name}.lock"))
        label_columns = ["room", "floor"] if by_room else ["x", "y", "floor"]
        self._header = [*_KEY_COLUMNS, *label_columns, "anchor", "rssi", *_PROVENANCE_COLUMNS]
        self._run_number = 0
        with self._lock:
            if not path.exists() or not path.stat().st_size:
                self._history_path.unlink(missing_ok=True)  # it describes a survey that was deleted
                self._write_table(path, {})
            self._load_files()

    @property
    def next_undo(self) -> Operation | None:
        """The operation that `undo` would revert."""
        return self._history.undo_stack[-1] if self._history.undo_stack else None

    @property
    def next_redo(self) -> Operation | None:
        """The operation that `redo` would apply again."""
        return self._history.redo_stack[-1] if self._history.redo_stack else None

    def add_recording(self, label: Label, fixes: Sequence[Fix]) -> None:
        """Save the scans of `fixes` as a new run. They replace a point's earlier scans, and add to a room's."""
        with self._open_transaction():
            replaced_keys = self._find_scans(lambda other: other == label) if isinstance(label, Point) else []
            added = self._build_scans([(fix, label) for fix in fixes], continue_run=False)
            self._commit_operation(f"recording of {describe_label(label, self._site)}", added, replaced_keys)

    def add_scans(self, scans: Sequence[tuple[Fix, Label]], description: str, continue_run: bool = False) -> None:
        """Save labelled scans as one operation, in the previous call's run if `continue_run` and else in a new one."""
        with self._open_transaction():
            self._commit_operation(description, self._build_scans(scans, continue_run), [])

    def delete(self, label: Label) -> int:
        """Remove the scans of `label`, and return their count."""
        return self._delete_matching(lambda other: other == label, describe_label(label, self._site))

    def delete_room(self, name: str) -> int:
        """Remove the scans of the room `name`, on every floor and ignoring case, and return their count."""
        return self._delete_matching(lambda label: self._is_room(label, name), name)

    def rename_room(self, old_name: str, new_name: str) -> int:
        """Relabel the scans of the room `old_name`, on every floor and ignoring case, and return their count."""
        with self._open_transaction():
            old_keys = self._find_scans(lambda label: self._is_room(label, old_name))
            renamed_rows = []
            for scan_number, key in enumerate(old_keys, self._max_scan_number + 1):
                for row in map(list, self._active_scans[key]):
                    row[_SCAN_INDEX] = str(scan_number)
                    row[_LABEL_INDEX] = _format_cell(new_name)
                    renamed_rows.append(row)
            self._commit_operation(f"renaming of {old_name} to {new_name}", _group_by_scan(renamed_rows), old_keys)
        return len(old_keys)

    def undo(self, operation_id: str) -> Operation | None:
        """Revert and return `next_undo` if it has `operation_id`. Otherwise change nothing, and return None."""
        with self._open_transaction():
            operation = self.next_undo
            if not operation or operation.id != operation_id:
                return None
            self._swap_scans({key: self._archived_scans[key] for key in operation.removed}, operation.added)
            self._history.redo_stack.append(self._history.undo_stack.pop())
            self._history.save(self._history_path)
        return operation

    def redo(self, operation_id: str) -> Operation | None:
        """Apply and return `next_redo` if it has `operation_id`. Otherwise change nothing, and return None."""
        with self._open_transaction():
            operation = self.next_redo
            if not operation or operation.id != operation_id:
                return None
            self._history.undo_stack.append(self._history.redo_stack.pop())
            self._history.save(self._history_path)
            self._swap_scans({key: self._archived_scans[key] for key in operation.added}, operation.removed)
        return operation

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[None]:
        """Lock the files and reload them, since another command may have changed them."""
        with self._lock:
            self._load_files()
            yield
            self._refresh_summary()

    def _load_files(self) -> None:
        """Read the survey, its archive and its history, and check that the survey is of this kind."""
        try:
            rows = self._read_rows(self.path)
            archived_rows = self._read_rows(self._archive_path) if self._archive_path.exists() else []
            # Versions up to 0.2 appended rows, so one that was killed may have left the last row incomplete.
            truncated_row = rows.pop() if rows and not self.path.read_bytes().endswith(b"\n") else None
            self._active_scans = _group_by_scan(rows)
            self._archived_scans = _group_by_scan(archived_rows)
            self._history = UndoHistory.load(self._history_path)
            self._refresh_summary()
        except (ValueError, csv.Error) as error:
            kind = "rooms" if self.by_room else "points"
            raise RadiofixError(
                f"{self.path} or {self._archive_path.name} does not have the format of a radiofix survey of {kind}; "
                "name a new file with -o"
            ) from error
        if any(row[_SIMULATED_INDEX] != self._simulated_cell for row in rows):
            stored_kind, new_kind = ("real", "simulated") if self._is_simulated else ("simulated", "real")
            raise RadiofixError(f"{self.path} contains {stored_kind} scans, and the new scans are {new_kind}; use -o")
        if truncated_row:
            self._archived_scans = _group_by_scan([*archived_rows, truncated_row])
            self._write_table(self._archive_path, self._archived_scans)
            self._write_table(self.path, self._active_scans)

    def _refresh_summary(self) -> None:
        """Recompute the scan counts and the highest scan and run numbers, and drop inapplicable operations."""
        self.scan_counts = Counter(self._parse_label(rows[0]) for rows in self._active_scans.values())
        self._max_scan_number = max(map(_get_scan_number, self._active_scans.values()), default=0)
        self._max_run_number = max((int(rows[0][_RUN_INDEX]) for rows in self._active_scans.values()), default=0)
        self._history.drop_inapplicable(set(self._active_scans), set(self._archived_scans))

    def _commit_operation(self, description: str, added: _ScanTable, removed_keys: list[str]) -> None:
        """Push an operation onto the undo stack and apply it, unless it is empty."""
        if added or removed_keys:
            self._history.push(Operation(description=description, added=list(added), removed=removed_keys))
            self._history.save(self._history_path)
            self._swap_scans(added, removed_keys)

    def _swap_scans(self, incoming: _ScanTable, outgoing_keys: Collection[str]) -> None:
        """Put `incoming` into the survey file, and move the scans with `outgoing_keys` to the archive."""
        if outgoing_keys:
            self._archived_scans |= {key: self._active_scans.pop(key) for key in outgoing_keys}
            self._write_table(self._archive_path, self._archived_scans)
            log.info("The scans as they were before are in %s", self._archive_path)
        scans = self._active_scans | incoming
        sorted_keys = sorted(scans, key=lambda key: _get_scan_number(scans[key]))
        self._active_scans = {key: scans[key] for key in sorted_keys}
        self._write_table(self.path, self._active_scans)
        if self._archived_scans.keys() & incoming.keys():
            self._archived_scans = {key: rows for key, rows in self._archived_scans.items() if key not in incoming}
            self._write_table(self._archive_path, self._archived_scans)

    def _delete_matching(self, matches: Callable[[Label], bool], name: str) -> int:
        with self._open_transaction():
            keys = self._find_scans(matches)
            self._commit_operation(f"deletion of {name}", {}, keys)
        return len(keys)

    @staticmethod
    def _is_room(label: Label, name: str) -> bool:
        return isinstance(label, RoomLabel) and label.name.casefold() == name.strip().casefold()

    def _find_scans(self, matches: Callable[[Label], bool]) -> list[str]:
        return [key for key, rows in self._active_scans.items() if matches(self._parse_label(rows[0]))]

    def _parse_label(self, row: _Row) -> Label:
        if self.by_room:
            name, floor, *_ = row[_LABEL_INDEX:]
            return RoomLabel(name.strip(), int(floor))  # escape_formula may have prefixed a space
        x, y, floor, *_ = row[_LABEL_INDEX:]
        return Point(float(x), float(y), int(floor))

    def _build_scans(self, scans: Sequence[tuple[Fix, Label]], continue_run: bool) -> _ScanTable:
        """Return the CSV rows of labelled `scan_counts`, numbered after the file's last scan.

        An anchor of the site that was not detected gets a row with no RSSI, which records that it was installed.
        """
        if not (continue_run and self._run_number):
            self._run_number = self._max_run_number + 1
        device_site = self._site.to_device_site()
        empty_metadata = (None,) * len(ANCHOR_HISTORY_COLUMNS)
        rows = []
        for scan_number, (fix, label) in enumerate(scans, self._max_scan_number + 1):
            site = device_site if fix.node > messages.MAX_NODE else self._site
            metadata_by_anchor = {
                normalise_anchor_name(anchor.name): (anchor.number, *anchor.position)
                for anchor in site.anchors
                if site.is_measured_by_tags(anchor)
            }
            for name in metadata_by_anchor | fix.scan:
                metadata = metadata_by_anchor.get(name, empty_metadata)
                values = (scan_number, self._run_number, fix.t, *label, name, fix.scan.get(name), *metadata)
                rows.append([*map(_format_cell, values), self._simulated_cell])
        return _group_by_scan(rows)

    def _read_rows(self, path: Path) -> list[_Row]:
        """Return the rows below the header, padded to the current format's columns."""
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = filter(None, csv.reader(file))
            if next(rows, self._header) not in (self._header, self._header[: -len(_PROVENANCE_COLUMNS)]):
                raise ValueError("unexpected header")
            return [row + [""] * (len(self._header) - len(row)) for row in rows]

    def _write_table(self, path: Path, table: _ScanTable) -> None:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(self._header)
        for rows in table.values():
            writer.writerows(rows)
        write_atomically(path, text.getvalue().encode())
