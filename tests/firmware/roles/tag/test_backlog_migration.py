"""Migration of the backlog that firmware 0.1.0 saved."""

import io
import struct

from radiofix.gateway.reports import decode_report
from radiofix_node.network.backlog import Backlog
from radiofix_node.protocol import messages
from radiofix_node.roles.tag.backlog_migration import migrate_backlog
from support.frames import encode_report


def test_an_old_record_keeps_its_number_time_position_and_entries():
    entries = bytes([1, 100, 3, 6, 90]) + b"abcdef" + bytes([messages.VALUES_ENTRY, 7]) + b'{"a":1}'
    record = struct.pack("<HIIBHhHiii5H", 39 + len(entries), 8, 5000, 0, 2, 1, 150, 300, -400, 0, *[0] * 5) + entries
    backlog = Backlog(400, 99)
    migrate_backlog(backlog, [7, 8, 9], io.BytesIO(record), 6000)
    _, _, (fix,) = decode_report(encode_report(backlog, 1000), 1001, 0, 0, {3: "hall"})
    assert (fix.key, fix.t, fix.x, fix.y, fix.floor, fix.radius) == ((1001, 7, 8), -2, 3, -4, 1, 1.5)
    assert fix.scan == {"hall": -77.5, b"abcdef".hex(): -82.5}
    assert fix.values == {"a": 1}
