/** @file The parts that the panels of a survey and of a guided walk share. */
import { fillList, getById, setText } from "./dom.js";
import { formatDuration } from "./time.js";

/** Return whether the tag's newest scan is within its timeout, by the browser's clock. */
function isTagLive({ survey, elapsed_s, is_current }) {
  return is_current && survey.scan_age_s !== null && survey.scan_age_s + elapsed_s < survey.scan_timeout_s;
}

/** Return the header's badge when the gateway is connected and the tag has timed out; else undefined, for the default. */
export function getTagTimeoutLabel(state) {
  return state.survey && state.is_current && state.connected && !isTagLive(state) ? "no tag" : undefined;
}

/** Draw the parts that every mode has: the error message, the progress bar, and the readings unless they are stale. */
export function drawCommonParts(state) {
  const { error_message, progress, readings, scan_age_s } = state.survey;
  setText(getById("survey-error"), error_message);
  getById("progress").value = progress;
  const list = getById("rssi-list");
  fillList(list, isTagLive(state) ? readings.map(([title, dbm]) => ({ title, pill: `${dbm.toFixed(0)} dBm` })) : []);
  if (!state.is_current) list.dataset.empty = `No update for ${formatDuration(state.elapsed_s)}.`;
  else if (scan_age_s === null) list.dataset.empty = "No scan received yet. Is the tag on?";
  else list.dataset.empty = `The tag has not reported for ${formatDuration(scan_age_s + state.elapsed_s)}.`;
}
