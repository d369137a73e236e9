"""Input and output: the scan and anchor types, table readers, model files, text decoding and atomic writes."""
