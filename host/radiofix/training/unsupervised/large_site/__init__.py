"""Learning and recalibration for a site with more anchors than a radio map on the tag can have."""
