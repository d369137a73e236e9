"""Scores each room for a device's RSSI, from the anchors' areas and from a survey of rooms. It needs no position."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import Array

from ...errors import RadiofixError
from ...site import Site

UNDETECTED_DBM = -100.0  # the RSSI of a non-detection: just below a BLE receiver's sensitivity
MIN_DETECTED_DBM = UNDETECTED_DBM + 1  # a smoothed RSSI decays towards UNDETECTED_DBM, and never reaches it
_SCANS_PER_FINGERPRINT = 5  # so that a fingerprint is about as smooth as the tracker's RSSI
_MAX_FINGERPRINTS_PER_ROOM = 200  # the newest; it bounds the time of a fix
_SHRINKAGE = 0.5  # of each fingerprint towards its room's mean, since a short survey samples the multipath sparsely
_BANDWIDTH_DB = 4.0
_DB_PER_LOG_LIKELIHOOD = 4.0  # the weight of the survey against the areas
_MAX_AREA_PENALTY_DB = 10.0  # so that a survey can overrule a misleading anchor
_UNSURVEYED_RESIDUAL_DB = 3.5  # a room with no survey scores as if its fingerprint were this far off at each anchor
_SURVEY_COLUMN_TYPES = {"scan": int, "t": float, "room": str, "floor": int, "anchor": str, "rssi": float}


def to_milliwatts(rssi_dbm: float) -> float:
    """Convert dBm to mW. RSSI is averaged in mW, where a deep fade on one BLE channel has little weight."""
    return math.pow(10, rssi_dbm / 10)


def to_dbm(power_mw: float) -> float:
    """Convert mW to dBm."""
    return 10 * math.log10(power_mw)


class SurveyedRoom(NamedTuple):
    """A room's floor, and its fingerprints x anchors in dBm, with NaN where an anchor was not installed."""

    floor: int
    fingerprints_dbm: pd.DataFrame


def build_fingerprints(scans_dbm: pd.DataFrame) -> pd.DataFrame:
    """Return a room's fingerprints from its scans x anchors, in order of time, with UNDETECTED_DBM in the gaps."""
    groups = np.arange(len(scans_dbm)) // _SCANS_PER_FINGERPRINT
    means_mw = scans_dbm.map(to_milliwatts).groupby(groups).mean()
    means_dbm = means_mw.tail(_MAX_FINGERPRINTS_PER_ROOM).map(to_dbm)
    return means_dbm + _SHRINKAGE * (means_dbm.mean() - means_dbm)


def read_surveyed_rooms(path: Path, site: Site) -> dict[str, SurveyedRoom]:
    """Read the file of `survey --rooms`, by room name. Raises RadiofixError if it has another format.

    Readings are filed under each anchor's current name. Those from before an anchor's `moved_at` are left out.
    """
    try:
        rows = pd.read_csv(
            path,
            usecols=list(_SURVEY_COLUMN_TYPES),
            dtype=_SURVEY_COLUMN_TYPES,
            keep_default_na=False,
            na_values={"rssi": [""]},
        )
    except (OSError, ValueError, OverflowError) as error:
        raise RadiofixError(f"{path} is not a file of `radiofix survey --rooms`: {error}") from error
    current_names = {
        normalise_anchor_name(name): normalise_anchor_name(anchor.name)
        for anchor in site.anchors
        for name in (*anchor.former_names, anchor.name)
    }
    moved_s = {
        normalise_anchor_name(anchor.name): anchor.moved_at.timestamp() for anchor in site.anchors if anchor.moved_at
    }
    rows["anchor"] = rows["anchor"].map(lambda name: current_names.get(normalise_anchor_name(name)))
    is_current = rows["t"] >= rows["anchor"].map(lambda name: moved_s.get(name, -math.inf))
    rows = rows[rows["anchor"].notna() & is_current & (rows["room"].str.strip() != "")]
    rows = rows.assign(room=rows["room"].str.strip(), rssi=rows["rssi"].fillna(UNDETECTED_DBM).clip(UNDETECTED_DBM, 0))
    return {
        str(name): SurveyedRoom(
            int(room_rows["floor"].iloc[-1]),
            build_fingerprints(room_rows.pivot_table(index="t", columns="anchor", values="rssi", aggfunc="max")),
        )
        for name, room_rows in rows.groupby("room")
    }


class RoomMap:
    """The rooms of a site: its anchors' areas and the `surveyed` rooms. `floors` has each room's floor, by name."""

    def __init__(self, site: Site, surveyed: Mapping[str, SurveyedRoom]) -> None:
        self._anchor_names = sorted(site.anchor_names)
        self._areas = {normalise_anchor_name(anchor.name): anchor.area for anchor in site.anchors if anchor.area}
        area_names = {area.casefold(): area for area in self._areas.values()}
        surveyed = {area_names.get(name.casefold(), name): room for name, room in surveyed.items()}
        self._fingerprints_dbm = {
            name: room.fingerprints_dbm.reindex(columns=self._anchor_names).to_numpy(float)
            for name, room in surveyed.items()
        }
        self.is_surveyed = bool(surveyed)
        self.floors = {name: room.floor for name, room in surveyed.items()}
        self.floors |= {anchor.area: anchor.floor for anchor in site.anchors if anchor.area}

    def score_rooms(self, rssi_dbm: Mapping[str, float]) -> dict[str, float]:
        """Return a score in dB for each possible room; the highest is the likeliest.

        `rssi_dbm` has the smoothed RSSI of each anchor that is online. A room's score is the power that its area's
        anchors receive, relative to the strongest area, plus the weighted log-likelihood of its fingerprints.
        A room with no anchor has only the second term.
        """
        area_powers_mw: dict[str, float] = {}
        for anchor, area in self._areas.items():
            if anchor in rssi_dbm:
                area_powers_mw[area] = area_powers_mw.get(area, 0) + to_milliwatts(rssi_dbm[anchor])
        max_power_mw = max(area_powers_mw.values(), default=0)
        scores_db = {area: to_dbm(power_mw / max_power_mw) for area, power_mw in area_powers_mw.items()}
        if not self.is_surveyed:
            is_detected = any(rssi_dbm.get(anchor, -math.inf) > MIN_DETECTED_DBM for anchor in self._areas)
            return scores_db if is_detected else {}
        scan_dbm = np.array([rssi_dbm.get(anchor, math.nan) for anchor in self._anchor_names])
        return {
            room: max(scores_db.get(room, 0), -_MAX_AREA_PENALTY_DB)
            + _DB_PER_LOG_LIKELIHOOD * self._compute_log_likelihood(room, scan_dbm)
            for room in scores_db | self._fingerprints_dbm
        }

    def _compute_log_likelihood(self, room: str, scan_dbm: Array) -> float:
        """Return the log of a Gaussian kernel density over the room's fingerprints, with the device's gain removed.

        Each detected anchor that a fingerprint lacks, and each one for a room with no survey, has a fixed residual.
        """
        is_detected = scan_dbm > MIN_DETECTED_DBM
        fingerprints_dbm = self._fingerprints_dbm.get(room, np.full((1, len(scan_dbm)), math.nan))
        residuals_db = scan_dbm - fingerprints_dbm
        is_compared = np.isfinite(residuals_db) & (is_detected | (fingerprints_dbm > MIN_DETECTED_DBM))
        residuals_db = np.where(is_compared, residuals_db, 0)
        gains_db = residuals_db.sum(axis=1) / np.maximum(is_compared.sum(axis=1), 1)
        squared_errors = ((residuals_db - gains_db[:, None]) ** 2 * is_compared).sum(axis=1)
        squared_errors += _UNSURVEYED_RESIDUAL_DB**2 * (is_detected & ~is_compared).sum(axis=1)
        return float(np.logaddexp.reduce(-squared_errors / (2 * _BANDWIDTH_DB**2))) - math.log(len(squared_errors))
