/** @file The panels of a survey of points and a survey of rooms. web/survey_routes.py serves their state. */
import { createRequestId, postRequest } from "./api.js";
import { createElement, getById, runAction, setText } from "./dom.js";
import { drawCommonParts, getTagTimeoutLabel } from "./survey_panel.js";
import { startWalk } from "./walk.js";

const SNAP_RADIUS_PX = 14;
const MAX_SNAP_RADIUS_M = 0.5;
const DEBOUNCE_MS = 800; // a second press of any button within this time is a double tap
const PENDING_TIMEOUT_MS = 5000; // until the buttons work again, if the state never confirms a command
const COLOURS = { remaining: "#94a3b8", unfinished: "#f59e0b", done: "#059669", target: "#2563eb" };

/** @typedef {[number, number, number]} Point x and y in metres, and the floor's number. */

const isJsonEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);

/** Sends commands, and draws the Cancel, Undo and Redo buttons. Each command names the object that it is meant for. */
class SurveyControls {
  #state = null;
  #pendingRequestId = null;
  #sentMs = -Infinity;

  constructor() {
    getById("cancel").onclick = () => this.sendCommand("cancel", { target_id: this.survey.recording.id });
    getById("undo").onclick = () => this.sendCommand("undo", { target_id: this.survey.undo.id });
    getById("redo").onclick = () => this.sendCommand("redo", { target_id: this.survey.redo.id });
  }

  /** The survey's state as last drawn, or undefined before the first. */
  get survey() {
    return this.#state?.survey;
  }

  /** Whether a command may be sent: the state is current, and shows the effect of the previous command. */
  get isReady() {
    const sinceSentMs = performance.now() - this.#sentMs;
    const isPending = this.#pendingRequestId !== null && sinceSentMs < PENDING_TIMEOUT_MS;
    return Boolean(this.survey) && this.#state.is_current && sinceSentMs >= DEBOUNCE_MS && !isPending;
  }

  /** Whether a command other than `cancel` may be sent. */
  get isIdle() {
    return this.isReady && !this.survey.recording;
  }

  /**
   * Send a command, unless the controls are not ready.
   * @param {string} action One of the actions of `Command` in survey_routes.py.
   * @param {object} fields Its other fields.
   * @returns {string | null} The request's id, or null if nothing was sent.
   */
  sendCommand(action, fields) {
    if (!this.isReady) return null;
    const requestId = createRequestId();
    this.#pendingRequestId = requestId;
    this.#sentMs = performance.now();
    for (const button of getById("survey").querySelectorAll("button")) button.disabled = true;
    runAction(() => postRequest("survey", { action, request_id: requestId, published_s: this.survey.published_s, ...fields }));
    return requestId;
  }

  /** Store and draw `state`. The buttons have fixed positions, so a late tap cannot activate another one. */
  draw(state) {
    this.#state = state;
    const { last_request_id, message, recording, undo, redo } = state.survey;
    if (last_request_id === this.#pendingRequestId) this.#pendingRequestId = null;
    drawCommonParts(state);
    setText(getById("message"), message);
    setText(getById("undo"), undo ? `Undo ${undo.description}` : "Undo");
    getById("redo").title = redo ? `Redo ${redo.description}` : "";
    getById("cancel").disabled = !(this.isReady && recording);
    getById("undo").disabled = !(this.isIdle && undo);
    getById("redo").disabled = !(this.isIdle && redo);
  }
}

/**
 * Start the survey of points. A tap only selects a point, so an accidental one records nothing.
 * The selection lasts until its recording is saved: through a cancellation, a tag timeout and a reload.
 * @param {import("./plan.js").Plan} plan
 */
function startPointSurvey(plan) {
  const controls = new SurveyControls();
  const markers = L.layerGroup().addTo(plan.map);
  const storageKey = `survey selection of ${plan.site.name}`;
  /** @type {{point: Point, recordingId?: string} | null} */
  let selection = JSON.parse(sessionStorage.getItem(storageKey));

  const isOnShownFloor = (point) => point?.[2] === plan.floor.number;
  const getSelectedPoint = () => (isOnShownFloor(selection?.point) ? selection.point : undefined);
  const getTarget = () =>
    controls.survey.recording?.label ?? getSelectedPoint() ?? controls.survey.remaining.find(isOnShownFloor);

  function setSelection(newSelection) {
    selection = newSelection;
    sessionStorage.setItem(storageKey, JSON.stringify(selection));
  }

  /** Return the known point near the site coordinates `x` and `y`, or else those, rounded to the centimetre. */
  function snapToPoint([x, y]) {
    const { remaining, unfinished, done } = controls.survey;
    const getDistance = (point) => Math.hypot(point[0] - x, point[1] - y);
    const knownPoints = [...remaining, ...unfinished, ...done].filter(isOnShownFloor);
    const [nearest] = knownPoints.sort((first, second) => getDistance(first) - getDistance(second));
    const snapRadiusM = Math.min(MAX_SNAP_RADIUS_M, SNAP_RADIUS_PX / 2 ** plan.map.getZoom());
    if (nearest && getDistance(nearest) < snapRadiusM) return nearest;
    return [Math.round(100 * x) / 100, Math.round(100 * y) / 100, plan.floor.number];
  }

  function describePoint([x, y, floorNumber]) {
    const floor = plan.site.floors.find(({ number }) => number === floorNumber);
    return `x ${x.toFixed(1)} m, y ${y.toFixed(1)} m${plan.site.floors.length > 1 ? `, ${floor.name}` : ""}`;
  }

  function getAdvice(target, isRecorded) {
    if (!target) return "This floor is covered. Tap to add or redo a point.";
    if (controls.survey.recording) return `Hold still at ${describePoint(target)}.`;
    if (!getSelectedPoint()) return `Go to ${describePoint(target)}, or tap where you stand.`;
    return `You stand at ${describePoint(target)}.${isRecorded ? " Recording replaces its scans." : ""}`;
  }

  function drawPoints() {
    const { remaining, unfinished, done } = controls.survey;
    const target = getTarget();
    const addMarkers = (points, radius, color, fillOpacity) => {
      for (const point of points.filter(isOnShownFloor)) {
        L.circleMarker(plan.toMap(point), { radius, color, fillOpacity, weight: 2, interactive: false }).addTo(markers);
      }
    };
    markers.clearLayers();
    addMarkers(remaining, 4, COLOURS.remaining, 0);
    addMarkers(unfinished, 6, COLOURS.unfinished, 0.5);
    addMarkers(done, 6, COLOURS.done, 0.8);
    addMarkers([target], 13, COLOURS.target, 0.25);
    const isRecorded = [...done, ...unfinished].some((point) => isJsonEqual(point, getSelectedPoint()));
    const counts = `${done.length} done,${unfinished.length ? ` ${unfinished.length} unfinished,` : ""} ${remaining.length} to go.`;
    setText(getById("advice"), `${counts} ${getAdvice(target, isRecorded)}`);
    getById("record").disabled = !(controls.isIdle && target);
    getById("delete").disabled = !(controls.isIdle && isRecorded);
  }

  plan.map.on("click", ({ latlng }) => {
    if (!controls.survey || controls.survey.recording) return;
    setSelection({ point: snapToPoint(plan.toSite(latlng)) });
    drawPoints();
  });
  getById("record").onclick = () => {
    const point = getTarget();
    const recordingId = controls.sendCommand("record", { point });
    if (recordingId) setSelection({ point, recordingId });
  };
  getById("delete").onclick = () => controls.sendCommand("delete", { point: getSelectedPoint() });

  function draw(state) {
    if (!state.survey) return;
    controls.draw(state);
    if (selection && selection.recordingId === state.survey.last_saved_id) setSelection(null);
    drawPoints();
  }
  return { draw, getLinkLabel: getTagTimeoutLabel };
}

/**
 * Start the survey of rooms, which has a button for each room of the floor that is shown.
 * @param {import("./plan.js").Plan} plan
 */
function startRoomSurvey(plan) {
  const controls = new SurveyControls();
  const recordRoom = (name) => controls.sendCommand("record", { room: [name, plan.floor.number] });

  getById("room").onsubmit = (event) => {
    event.preventDefault();
    recordRoom(getById("room-name").value);
  };

  function drawRoomButtons() {
    const { done, unfinished } = controls.survey;
    const recordedNames = [...done, ...unfinished].filter(([, floor]) => floor === plan.floor.number).map(([name]) => name);
    const zoneNames = plan.site.zones.filter(({ floor }) => floor === plan.floor.number).map(({ name }) => name);
    const names = [...new Set([...zoneNames, ...recordedNames])];
    const texts = names.map((name) => (recordedNames.includes(name) ? `${name} ✓` : name));
    const container = getById("rooms");
    if (!isJsonEqual(texts, [...container.children].map((button) => button.textContent))) {
      const createButton = (name, index) => createElement("button", texts[index], { onclick: () => recordRoom(name) });
      container.replaceChildren(...names.map(createButton));
    }
    for (const button of [...container.children, getById("record-room")]) button.disabled = !controls.isIdle;
  }

  function draw(state) {
    if (!state.survey) return;
    controls.draw(state);
    drawRoomButtons();
    const room = state.survey.recording?.label[0];
    setText(getById("advice"), room ? `Move about ${room}.` : "Press the room that you are in, at a few positions in each.");
  }
  return { draw, getLinkLabel: getTagTimeoutLabel };
}

/**
 * Start the panel for the site's mode: "survey", "rooms" or "walk".
 * @param {import("./plan.js").Plan} plan
 * @returns {object} The hooks that page.js calls.
 */
export function startSurvey(plan) {
  return { survey: startPointSurvey, rooms: startRoomSurvey, walk: startWalk }[plan.site.mode](plan);
}
