"""Learns and recalibrates radio maps without a survey, from the anchors' positions and scans at unknown positions."""
