"""The records that a virtual node exchanges with the host, and the durations of a node's operations."""

from .instruction_table import INSTRUCTIONS

RECORD = "<BqiH"  # kind, time in us, argument, length of the data that follows
RECORD_BYTES = 15
RESET_HEADER = "<qq"  # sleep duration and watchdog timeout in us; RTC memory follows
# Record kinds from a node. SEND's argument is 2 * txpower_dbm << 8 | channel << 1 | needs_confirmation.
WAIT, LISTEN, SEND, ADVERTISE, SCAN, OUTPUT, PINS, POWER, RESET, WAKE_PIN_ARMED, SEGMENT, FLASH_WRITE = range(12)
# Record kinds to a node.
RESUME, FRAME, ADVERTISEMENT, INPUT, ACCESS_POINT, SENT, MOTION, SUPPLY, INPUT_LEVELS = range(9)
# An INPUT_LEVELS record is a series of two bytes: a pin's number and its new level.
SUPPLY_STEP = "<qfB"  # a SUPPLY record is a series of these: start time in us, current in amperes, and phase code
SUPPLY_STEP_BYTES = 13
SUPPLY_INTERVAL_US = 10_000  # between two SUPPLY records
SUPPLY_DELAY_US = 2 * SUPPLY_INTERVAL_US  # a meter lags by this, so that each step arrives before it is measured
# Power states.
AWAKE, RADIO, SWITCHING, LIGHT_SLEEP, DEEP_SLEEP, BOOTING, TRANSMIT = range(7)
# Reset causes, with the values of machine.reset_cause().
POWER_ON_RESET, HARD_RESET, WATCHDOG_RESET, DEEP_SLEEP_RESET, SOFT_RESET = 1, 2, 3, 4, 5
BLE_CHANNEL = -1
FOREVER_US = 2**62
FLASH_BLOCK_BYTES = 4096
MAC_BYTES = 6

# Published durations for ESP32 boards. The radio's published 49 ms cover a start, one transmission and a stop.
BOOT_US = 418_000
RADIO_START_US = 45_000
RADIO_STOP_US = 3_000
WIFI_SCAN_US = 1_600_000
ERASE_US = 70_000
SERIAL_BYTE_US = 87
# Assumed durations of the drivers and the flash.
PROGRAM_US = 500  # 128 bytes
DRIVER_SEND_US = 150
WAKE_US = 1_000  # from light sleep
I2C_US = 170
# The firmware's execution time, charged at its stub calls. The sums match its RV32 instructions, at INSTRUCTION_NS
# each; docs/emulation.md gives the basis.
INSTRUCTION_NS = 23
_COSTS_US = {name: count * INSTRUCTION_NS / 1000 for name, count in INSTRUCTIONS.items()}
READ_BYTE_US = _COSTS_US["READ_BYTE"]  # of flash, including the loading of the module that is read
COLLECT_US = round(_COSTS_US["COLLECT"])  # a garbage collection
TICKS_US = round(_COSTS_US["TICKS"])  # reading the clock
CALL_US = round(_COSTS_US["CALL"])  # any other driver call
FRAME_US = round(_COSTS_US["FRAME"])  # reading a frame and parsing its header
CCM_US = round(_COSTS_US["CCM"])  # encrypting or decrypting a frame, and handling it
BLOCK_US = round(_COSTS_US["BLOCK"])  # any other AES call
SEND_US = round(_COSTS_US["SEND"])  # building a frame
CRC_US = round(_COSTS_US["CRC"])  # including the rest of a serial line's handling
ADVERTISEMENT_US = round(_COSTS_US["ADVERTISEMENT"])
ACCESS_POINT_US = round(_COSTS_US["ACCESS_POINT"])  # handling one result of a Wi-Fi scan
READING_US = round(_COSTS_US["READING"])  # recording one anchor's RSSI, and its part of scheduling the next fix
FIRMWARE_COST_NAMES = (
    "TICKS_US",
    "CALL_US",
    "FRAME_US",
    "CCM_US",
    "BLOCK_US",
    "SEND_US",
    "CRC_US",
    "ADVERTISEMENT_US",
    "ACCESS_POINT_US",
    "READING_US",
)
