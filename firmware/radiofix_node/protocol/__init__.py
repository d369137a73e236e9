"""What nodes and the host agree on: message layouts, frame encryption and serial framing."""
