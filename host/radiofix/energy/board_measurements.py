"""The file format of the measurements of `radiofix doctor`. It holds no key, address or name."""

import codecs
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from ..errors import RadiofixError

FORMAT_VERSION = 1
MAGIC = "radiofix checkup"
_MAX_FILE_BYTES = 100_000
_MAX_DURATION_US = 10**7
_MAX_REPLY_LOSS = 0.5  # at this loss nearly every fix waits for its whole receive window, so the cost saturates


class BoardMeasurements(BaseModel):
    """A tag's measured timing, memory use and reply loss. A quantity that could not be measured is None."""

    kind: str = MAGIC
    format: int = FORMAT_VERSION
    board: str
    simulated: bool
    radio_start_us: int = Field(ge=0, le=_MAX_DURATION_US)
    radio_stop_us: int = Field(ge=0, le=_MAX_DURATION_US)
    frame_us: int = Field(ge=0, le=_MAX_DURATION_US)
    collect_us: int = Field(ge=0, le=_MAX_DURATION_US)
    replies_lost: float = Field(ge=0, le=1)
    slots_missed: float = Field(ge=0, le=1)
    heap_used_bytes: int
    system_free_bytes: int
    kernel_us: int | None = Field(None, ge=0, le=_MAX_DURATION_US)
    kernel_instructions: int | None = Field(None, gt=0)
    wake_us: int | None = Field(None, le=_MAX_DURATION_US)
    restart_ms: int | None = Field(None, ge=0, le=_MAX_DURATION_US // 1000)

    def estimate_frame_loss(self) -> float:
        """Return the loss probability p of one frame, from replies_lost = 1 - (1 - p)^2 for a ping and its reply."""
        return float(1 - (1 - min(self.replies_lost, _MAX_REPLY_LOSS)) ** 0.5)


def load_board_measurements(path: Path) -> BoardMeasurements:
    """Load a file of `radiofix doctor`. Raises RadiofixError if it is invalid or has a newer format."""
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        measurements = BoardMeasurements.model_validate_json(data)
    except ValidationError as error:
        raise RadiofixError(f"{path} is not a file that this `radiofix doctor` wrote") from error
    if measurements.format > FORMAT_VERSION:
        raise RadiofixError(f"{path}: format {measurements.format} is newer than this radiofix; upgrade it")
    return measurements
