"""Records which board has which node number, so that no two boards are flashed as the same node."""

import itertools
import json

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_node.protocol import messages

from ..errors import RadiofixError
from ..io.files import write_atomically
from .site import Site

REGISTRY_FILE = "boards.json"


def create_registry_lock(site: Site, simulated: bool) -> FileLock:
    """Return the lock to hold from reading the registry to writing it, since several processes may be flashing."""
    return FileLock(site.get_data_directory(simulated) / f".{REGISTRY_FILE}.lock")


class NodeRegistry:
    """The node number of each flashed board, by its chip id. Raises RadiofixError if the file is damaged."""

    def __init__(self, site: Site, simulated: bool = False) -> None:
        self._site = site
        self._path = site.get_data_directory(simulated) / REGISTRY_FILE
        try:
            self.number_by_chip_id = TypeAdapter(dict[str, int]).validate_json(self._path.read_bytes())
        except FileNotFoundError:
            self.number_by_chip_id = {}
        except ValidationError as error:
            raise RadiofixError(f"{self._path} is damaged; repair or remove it") from error

    def is_assigned_to_other_board(self, number: int, chip_id: str) -> bool:
        """Return whether a board other than `chip_id` has the node `number`."""
        return any(
            other_number == number and other_id != chip_id for other_id, other_number in self.number_by_chip_id.items()
        )

    def suggest_name(self, role: str, chip_id: str) -> str:
        """Return the board's previous name if that suits `role`, or else the first name that has no board.

        Raises RadiofixError if an anchor is needed and every one has a board.
        """
        previous_number = self.number_by_chip_id.get(chip_id, 0)
        was_tag = previous_number > messages.MAX_ANCHOR
        if previous_number in self._site.node_names and was_tag == (role == "tag"):
            return self._site.node_names[previous_number]
        return self._suggest_tag_name() if role == "tag" else self._suggest_anchor_name(role == "gateway")

    def _suggest_tag_name(self) -> str:
        for tag in self._site.tags:
            if tag.number not in self.number_by_chip_id.values():
                return tag.name
        used_names = self._site.anchor_names | {normalise_anchor_name(tag.name) for tag in self._site.tags}
        return next(name for index in itertools.count(1) if (name := f"tag{index}") not in used_names)

    def _suggest_anchor_name(self, is_gateway: bool) -> str:
        assigned_numbers = set(self.number_by_chip_id.values())
        anchors = [anchor for anchor in self._site.anchors if anchor.number and anchor.number not in assigned_numbers]
        if not anchors:
            raise RadiofixError(
                "every anchor in site.toml has a board; add an anchor there, or replace one with --name"
            )
        if is_gateway:  # prefer a relay, and choose a listening anchor last
            anchors.sort(key=lambda anchor: (anchor.listen, not anchor.relay))
        return min(anchors, key=lambda anchor: anchor.gateway != is_gateway).name

    def assign_number(self, chip_id: str, number: int) -> None:
        """Assign `number` to the board `chip_id`, in place of any board that had it, and save the registry."""
        others = {other_id: other for other_id, other in self.number_by_chip_id.items() if other != number}
        self.number_by_chip_id = others | {chip_id: number}
        write_atomically(self._path, json.dumps(self.number_by_chip_id, indent=1).encode())
