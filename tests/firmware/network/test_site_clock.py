"""The clock that a site's anchors share."""

import struct

import pytest

from radiofix.simulator import scenarios
from radiofix.simulator.stubs.on_cpython import aes
from radiofix.simulator.virtual_site import VirtualSite
from radiofix_node.protocol import messages
from radiofix_node.protocol.frame_encryption import FrameCodec
from support.frames import decrypt_frame


def test_anchors_that_follow_each_others_beacons_keep_the_true_rate(real_micropython):
    codec = FrameCodec(scenarios.KEY, aes)
    frames = []
    with VirtualSite(scenarios.create_office_site(8, 0, mode="beacon"), scenarios.KEY, is_static=True) as virtual:
        virtual.add_anchors()
        virtual.sleep(7)
        virtual.medium.sniffers.append(lambda transmission: frames.append((virtual.medium.now_us, transmission.data)))
        virtual.sleep(6)
    beacons = [(time_us, frame) for time_us, frame in frames if frame[messages.KIND_OFFSET] == messages.BEACON]
    (first_us, first_frame), (last_us, last_frame) = beacons[0], beacons[-1]
    (_, first_ms), (_, last_ms) = (
        struct.unpack_from("<II", decrypt_frame(codec, frame)) for frame in (first_frame, last_frame)
    )
    assert last_ms - first_ms == pytest.approx((last_us - first_us) / 1000, rel=0.001)
