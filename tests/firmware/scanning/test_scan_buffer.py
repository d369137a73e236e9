"""The scan buffer's overflow rule."""

from radiofix_node.protocol import messages
from radiofix_node.scanning.scan_buffer import ScanBuffer


def test_a_scan_that_is_too_long_for_a_record_keeps_its_strongest_readings():
    scan = ScanBuffer(None, [])
    scan.allocate_entries(messages.IBEACON_BYTES)
    for index in range(40):
        scan.add_reading(messages.IBEACON_ENTRY, bytes([index]) * 20, 0, -100 - index * 7 % 40)
    assert sorted(scan.entries[1 : scan.finish_scan() : 22]) == list(range(138, 156))
