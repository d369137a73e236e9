"""Over-the-air updates: download, unpack, verify and install a release or a firmware archive."""
