"""Imports and exports a site's anchors, zones, walls and racks as CSV and GeoJSON."""
