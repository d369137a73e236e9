/** @file The panel of a guided walk. A tap on the map is a waypoint. web/survey_routes.py serves its state. */
import { createRequestId, postRequest } from "./api.js";
import { createElement, getById, runAction, setText } from "./dom.js";
import { drawCommonParts, getTagTimeoutLabel } from "./survey_panel.js";

const DEBOUNCE_MS = 800; // a second tap within this time is a double tap
/** The opacity of a cell that is almost covered, and of one with no scans nearby. */
const UNCERTAIN_OPACITY_RANGE = [0.15, 0.45];
const WAYPOINT_STYLE = { radius: 5, color: "white", weight: 1.5, fillColor: "#059669", fillOpacity: 1, interactive: false };
const TARGET_STYLE = { radius: 13, color: "#2563eb", weight: 3, fillOpacity: 0.25, interactive: false };

/**
 * Start the guided walk. Its phase goes from "walking" through "learning" to "finished" or "failed".
 * @param {import("./plan.js").Plan} plan
 */
export function startWalk(plan) {
  const layer = L.layerGroup().addTo(plan.map);
  const tagSelect = getById("walk-tag");
  /** The walk's state as last drawn, and the server's time minus the browser's, in seconds. */
  let survey = null;
  let clockOffsetS = 0;
  let drawnKey = null;
  let sentMs = -Infinity;

  const isFinished = () => survey?.phase === "finished" || survey?.phase === "failed";
  const sendCommand = (action, fields) => runAction(() => postRequest("survey", { action, request_id: createRequestId(), ...fields }));

  /** Send a command, unless it is the second of a double tap. */
  function sendDebounced(action, fields) {
    if (performance.now() - sentMs < DEBOUNCE_MS) return;
    sentMs = performance.now();
    sendCommand(action, fields);
  }

  /** Draw the uncertain cells, the waypoints and the target that are on the floor that is shown. */
  function drawMap() {
    const { uncertainty, waypoints, target, phase } = survey;
    const key = JSON.stringify([uncertainty, waypoints, target, phase, plan.floor]);
    if (key === drawnKey) return;
    drawnKey = key;
    const isOnFloor = (point) => point?.[2] === plan.floor.number;
    const [minOpacity, maxOpacity] = UNCERTAIN_OPACITY_RANGE;
    layer.clearLayers();
    if (uncertainty) {
      const toCell = ([x, y, , value]) => ({ centre: [x, y], opacity: minOpacity + value * (maxOpacity - minOpacity) });
      plan.createHeatMap(uncertainty.cells.filter(isOnFloor).map(toCell), uncertainty.step_m).addTo(layer);
    }
    for (const { point } of waypoints) if (isOnFloor(point)) L.circleMarker(plan.toMap(point), WAYPOINT_STYLE).addTo(layer);
    if (phase === "walking" && isOnFloor(target)) L.circleMarker(plan.toMap(target), TARGET_STYLE).addTo(layer);
  }

  /** List the tags. With several, the user must choose the one that they carry. */
  function drawTagSelect() {
    tagSelect.hidden = survey.tags.length < 2;
    for (const [node, name] of survey.tags) {
      if (![...tagSelect.options].some(({ value }) => Number(value) === node)) tagSelect.add(createElement("option", name, { value: node }));
    }
  }

  plan.map.doubleClickZoom.disable();
  plan.map.on("click", ({ latlng }) => {
    if (survey?.phase !== "walking") return;
    if (!tagSelect.hidden && !tagSelect.value) return tagSelect.reportValidity();
    const point = [...plan.toSite(latlng).map((value) => Math.round(100 * value) / 100), plan.floor.number];
    const node = Number(tagSelect.value) || survey.tags[0]?.[0];
    sendDebounced("waypoint", { point, node, published_s: Date.now() / 1000 + clockOffsetS });
  });
  getById("undo-waypoint").onclick = () => sendDebounced("undo", { target_id: survey.waypoints.at(-1).id });
  getById("finish").onclick = () => sendCommand("finish");

  function draw(state) {
    if (!state.survey) return;
    survey = state.survey;
    clockOffsetS = survey.published_s + state.elapsed_s - Date.now() / 1000;
    drawCommonParts(state);
    drawMap();
    drawTagSelect();
    setText(getById("advice"), survey.advice);
    const waypointCount = survey.waypoints.length;
    setText(getById("undo-waypoint"), waypointCount ? `Undo tap ${waypointCount}` : "Undo");
    getById("undo-waypoint").disabled = !waypointCount;
    for (const id of ["walk-controls", "readings", "health"]) getById(id).hidden = survey.phase !== "walking";
    getById("progress").hidden = isFinished();
    if (survey.phase === "learning") getById("progress").removeAttribute("value"); // indeterminate
  }

  function getLinkLabel(state) {
    if (isFinished()) return survey.phase === "finished" ? "finished" : "no model";
    return getTagTimeoutLabel(state);
  }

  return { draw, getLinkLabel, isFinished, onFloorDrawn: () => (drawnKey = null) };
}
