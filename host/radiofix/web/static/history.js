/** @file The history panel of the live map and of replay: one tag's visits, path and heat map over a period. */
import { LONG_TIMEOUT_MS, getJson, token } from "./api.js";
import { createElement, fillList, getById, runAction, setText } from "./dom.js";
import { formatDuration, readTimeInput, setTimeInput } from "./time.js";

const DEFAULT_PERIOD_S = 86_400;
/** A briefly visited cell stays visible, and the floor plan shows through the most visited one. */
const MIN_HEAT_OPACITY = 0.1;
const HEAT_OPACITY_RANGE = 0.75;

/**
 * Connect the history panel's controls.
 * @param {import("./plan.js").Plan} plan
 * @returns {{draw: (state: object) => void, onFloorDrawn: () => void}}
 */
export function startHistory(plan) {
  const overlay = L.layerGroup().addTo(plan.map);
  const tagSelect = getById("history-tag");
  const startInput = getById("history-start");
  const endInput = getById("history-end");
  /** The `<option>` of each tag that has been listed, by node number. */
  const optionByNode = new Map();
  /** The response of `GET /history` for the current selection, or null. */
  let summary = null;
  /** Identifies the newest request, so that a slower, older response is discarded. */
  let requestCount = 0;
  let isPeriodEdited = false;
  let latestState = null;

  /** Set the period to the last day of the log. */
  function setDefaultPeriod() {
    const [firstS, lastS] = latestState.span ?? [0, latestState.t];
    setTimeInput(startInput, Math.max(firstS, lastS - DEFAULT_PERIOD_S));
    setTimeInput(endInput, lastS + 1);
  }

  /** Draw the heat map and the path on the current floor. */
  function drawOverlay() {
    overlay.clearLayers();
    if (!summary) return;
    const maxDurationS = Math.max(...summary.heat.map(([, , , durationS]) => durationS));
    const getOpacity = (durationS) => MIN_HEAT_OPACITY + HEAT_OPACITY_RANGE * Math.sqrt(durationS / maxDurationS);
    const cells = summary.heat
      .filter(([, , floor]) => floor === plan.floor.number)
      .map(([x, y, , durationS]) => ({ centre: [x, y], opacity: getOpacity(durationS) }));
    plan.createHeatMap(cells, summary.cell_m).addTo(overlay);
    const polylines = [];
    let previousSegment = null;
    for (const [x, y, floor, segment] of summary.path) {
      const isOnFloor = floor === plan.floor.number;
      if (isOnFloor && segment !== previousSegment) polylines.push([]);
      if (isOnFloor) polylines.at(-1).push(plan.toMap([x, y]));
      previousSegment = isOnFloor ? segment : null;
    }
    L.polyline(polylines, { color: "#334155", weight: 1, opacity: 0.35, interactive: false }).addTo(overlay);
  }

  /** Show `summary` in the panel and on the map, or clear both if it is null. */
  function drawSummary() {
    getById("history-result").hidden = getById("legend-heat").hidden = !summary;
    const totalRows = (summary?.totals ?? []).map(([title, durationS]) => ({ title, pill: formatDuration(durationS) }));
    if (summary?.unobserved_s >= 1) totalRows.push({ title: "unobserved", pill: formatDuration(summary.unobserved_s), isMuted: true });
    const visitRows = (summary?.visits ?? []).map(({ zone, state, start_s, end_s }) => ({
      title: zone,
      isMuted: state !== "room",
      pill: formatDuration(end_s - start_s),
      detail: `from ${new Date(1000 * start_s).toLocaleString()}`,
    }));
    fillList(getById("totals"), totalRows);
    fillList(getById("visits"), visitRows);
    drawOverlay();
  }

  /** Switch to the floor on which the tag spent most of the period. */
  function showMostUsedFloor() {
    const cellsByFloor = Map.groupBy(summary.heat, ([, , floor]) => floor);
    const getDurationS = (floor) => (cellsByFloor.get(floor.number) ?? []).reduce((sum, [, , , durationS]) => sum + durationS, 0);
    const floor = plan.site.floors.reduce((best, other) => (getDurationS(other) > getDurationS(best) ? other : best), plan.floor);
    if (floor === plan.floor) return;
    plan.setFollowedNode(null); // A followed tag would switch the floor back.
    plan.showFloor(floor);
  }

  /** Clear the panel, then request and show the history of the selected tag and period. */
  async function loadSummary() {
    const requestNumber = ++requestCount;
    summary = null;
    drawSummary();
    if (!tagSelect.value) return;
    const query = new URLSearchParams({ node: tagSelect.value, from: readTimeInput(startInput), to: readTimeInput(endInput) });
    const response = await getJson(`history?${query}`, LONG_TIMEOUT_MS);
    if (requestNumber !== requestCount) return;
    summary = response;
    getById("csv").href = `history?${query}&csv&${new URLSearchParams({ token })}`;
    showMostUsedFloor();
    drawSummary();
  }

  tagSelect.onchange = () => {
    if (!isPeriodEdited) setDefaultPeriod();
    runAction(loadSummary);
  };
  startInput.oninput = endInput.oninput = () => (isPeriodEdited = true);
  startInput.onchange = endInput.onchange = () => runAction(loadSummary);

  return {
    onFloorDrawn: drawOverlay,
    draw(state) {
      getById("history").hidden = !state.has_history;
      if (!state.has_history) return;
      latestState = state;
      if (!isPeriodEdited && !startInput.value) setDefaultPeriod();
      for (const { node, tag } of state.tags) {
        if (!optionByNode.has(node)) optionByNode.set(node, tagSelect.appendChild(createElement("option", "", { value: node })));
        setText(optionByNode.get(node), tag);
      }
    },
  };
}
