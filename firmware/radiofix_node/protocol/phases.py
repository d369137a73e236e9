"""The phases of a fix, and the codes that mark them on three pins for a meter."""

WAKE, RADIO, INFERENCE, FILTER, REPORT, SLEEP = 0, 1, 2, 3, 4, 5
NAMES = ("wake", "radio", "inference", "filter", "report", "sleep")
PIN_COUNT = 3
# A Gray code: one pin changes at each step, so a meter never samples an intermediate value.
CODES = (0b001, 0b011, 0b010, 0b110, 0b100, 0b000)
# The user's program runs between fixes, so its phase is on the pins but not in a fix's record.
APP_NAME = "app"
APP_CODE = 0b101
