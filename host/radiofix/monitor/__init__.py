"""Processes logged fixes: the live loop, zones, the site's state, visits, replay and recalibration."""
