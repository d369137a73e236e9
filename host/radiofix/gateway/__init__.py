"""The host's end of the serial link to the gateways: ports, message decoding, acknowledgements and node health."""
