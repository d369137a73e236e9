"""Wrappers of the firmware's codecs that take and return bytes."""

from radiofix_node.protocol import frame_fields, messages


def encrypt_frame(codec, kind, destination, sender, boot, sequence, body):
    """Return the encrypted frame that carries `body`."""
    codec.tx_buffer[messages.BODY_OFFSET : messages.BODY_OFFSET + len(body)] = body
    return bytes(codec.encrypt_frame(kind, destination, sender, boot, sequence, len(body)))


def decrypt_frame(codec, frame):
    """Return the body of `frame`, or None if it fails authentication."""
    frame, size = bytearray(frame), len(frame) - messages.BODY_OFFSET
    is_authentic = frame_fields.has_valid_header(frame, codec.site_id, size) and not codec.apply_ccm(frame, 1)
    return bytes(frame[messages.BODY_OFFSET :]) if is_authentic else None


def encode_report(backlog, now_ms=0):
    """Return the FIXES message that a tag with `backlog` would send at the tick `now_ms`."""
    buffer = bytearray(messages.MESSAGE_OFFSET + messages.MAX_MESSAGE_BYTES)
    size = backlog.write_report(buffer, now_ms)
    return bytes(buffer[messages.MESSAGE_OFFSET :][:size])
