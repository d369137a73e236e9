/** @file The site editor. Each finished step is one operation, which the server saves to site.toml and can undo. */
import { LONG_TIMEOUT_MS, createRequestId, getJson, postRequest } from "./api.js";
import { createElement, getById, runAction, setText } from "./dom.js";

/** A tapped coordinate within this distance of a room corner's takes its value. */
const SNAP_DISTANCE_PX = 10;
/** Place keeps this distance from other anchors, so that each marker can be dragged and each label read. */
const PLACE_SPACING_PX = 60;
/** A second tap on Undo or Redo within this time is a double tap, and is ignored. */
const DOUBLE_TAP_MS = 600;
/** The floor plan stays legible under the cell with the largest error. */
const MAX_FORECAST_OPACITY = 0.47;
const ESTIMATE_COLOUR = "#7c3aed";
const DEFAULT_HINT = "Drag an anchor to move it. Changes are saved at once.";
const TOOLS = {
  scale: { minPoints: 2, maxPoints: 2, prompt: "Its length in metres", hint: "Tap both ends of something whose length you know." },
  room: { minPoints: 3, maxPoints: 200, prompt: "The room's name", hint: "Tap each corner in turn, and give the room a name." },
  anchor: { minPoints: 1, maxPoints: 1, prompt: "The anchor's name", hint: "Tap where it is, and give it a name." },
  floor: { minPoints: 0, maxPoints: 0, prompt: "The floor's name", hint: "The new floor goes above the others." },
};

/**
 * Connect the editor's controls.
 * @param {import("./plan.js").Plan} plan
 * @returns {import("./page.js").Mode}
 */
export function startEditor(plan) {
  const sketchLayer = L.layerGroup().addTo(plan.map);
  const forecastLayer = L.layerGroup().addTo(plan.map);
  const estimateLayer = L.layerGroup().addTo(plan.map);
  /** The active key of TOOLS, or null. */
  let toolName = null;
  /** The points that were tapped with the active tool, in site coordinates, and their floor. */
  let points = [];
  let sketchFloorNumber = null;
  /** The form's idempotency key. Saving again after a timeout reuses it, so the entry is added once. */
  let formRequestId = null;
  /** Operations run one at a time, so that each is based on the result of the one before. */
  let operationQueue = Promise.resolve();
  let isSaving = false;
  let historyTapMs = -Infinity;
  let forecastRequestCount = 0;

  /**
   * Queue a request that changes the site, then show the site as the file has it.
   * @param {() => Promise<{floor: number}>} sendRequest Its response names the floor that was changed.
   * @returns {Promise<boolean>} Whether the request succeeded.
   */
  function runOperation(sendRequest) {
    const operation = async () => {
      let response;
      try {
        response = await sendRequest();
      } catch (error) {
        plan.showFloor(plan.floor, false); // Returns a dragged anchor to its saved position.
        throw error;
      }
      plan.setSite(await getJson("site"), response.floor);
    };
    operationQueue = operationQueue.then(() => runAction(operation));
    return operationQueue;
  }

  /** Send an edit of the current floor. `fields` are those of the server's `Edit`. */
  function sendEdit(action, fields) {
    const edit = { id: createRequestId(), action, floor: plan.floor.number, ...fields };
    return runOperation(() => postRequest("edit", { revision: plan.site.editor.revision, ...edit }));
  }

  /** @param {?string} name A key of TOOLS, or null to close the form. */
  function selectTool(name) {
    toolName = name;
    points = [];
    formRequestId = createRequestId();
    const prompt = TOOLS[name]?.prompt ?? "";
    getById("edit-form").hidden = !name;
    getById("edit-history").hidden = Boolean(name);
    Object.assign(getById("edit-text"), { value: "", placeholder: prompt, ariaLabel: prompt });
    setText(getById("hint"), TOOLS[name]?.hint ?? DEFAULT_HINT);
    drawSketch();
  }

  /** Draw the tapped points, and enable the controls that apply. */
  function drawSketch() {
    sketchLayer.clearLayers();
    const corners = points.map((point) => plan.toMap(point));
    (toolName === "room" ? L.polygon : L.polyline)(corners, { interactive: false }).addTo(sketchLayer);
    corners.forEach((corner) => L.circleMarker(corner, { radius: 4, interactive: false }).addTo(sketchLayer));
    getById("plan-image").disabled = toolName === "floor" && !isSaving; // It would replace the current floor's image.
    getById("edit-save").disabled = isSaving || points.length < TOOLS[toolName]?.minPoints;
  }

  /** Align each coordinate of `point` with a nearby corner's, so that walls are straight and rooms meet. */
  function snapToCorners(point) {
    const zones = plan.site.zones.filter((zone) => zone.floor === plan.floor.number);
    const corners = [...zones.flatMap((zone) => zone.polygon), ...points];
    const snapDistanceM = SNAP_DISTANCE_PX / 2 ** plan.map.getZoom();
    return point.map((value, axis) => corners.find((corner) => Math.abs(corner[axis] - value) < snapDistanceM)?.[axis] ?? value);
  }

  /** Request the modelled error on the current floor, and draw it as a heat map. */
  async function drawForecast() {
    const requestNumber = ++forecastRequestCount;
    forecastLayer.clearLayers();
    if (plan.site.anchors.every(({ x }) => x === null)) return setText(getById("forecast"), "");
    setText(getById("forecast"), "Computing the modelled error…");
    const forecast = await getJson(`forecast/${plan.floor.number}`, LONG_TIMEOUT_MS).catch((error) => ({ error }));
    if (requestNumber !== forecastRequestCount) return;
    if (forecast.error) return setText(getById("forecast"), `No modelled error: ${forecast.error.message}`);
    const maxErrorM = Math.max(...forecast.cells.map(([, , errorM]) => errorM));
    const cells = forecast.cells.map(([x, y, errorM]) => ({ centre: [x, y], opacity: (MAX_FORECAST_OPACITY * errorM) / maxErrorM }));
    plan.createHeatMap(cells, forecast.step_m).addTo(forecastLayer);
    setText(getById("forecast"), `Modelled error of one scan: ${forecast.mean_m.toFixed(1)} m on average. Darker is worse.`);
  }

  /** Ask the user whether to remove the room `name`, and return the answer. */
  function confirmRoomRemoval(name) {
    return confirm(`Remove ${name}?`);
  }

  /** Ask the user whether to remove the anchor `name`, with a warning if it may be the only gateway. Return the answer. */
  async function confirmAnchorRemoval(name) {
    const { may_be_only_gateway } = await getJson(`gateway?${new URLSearchParams({ anchor: name })}`);
    const warning = may_be_only_gateway ? `No anchor but ${name} is known to be a gateway, and fixes need one. ` : "";
    return confirm(`${warning}Remove ${name}?`);
  }

  /** Return a toggle button that marks the zone at `index` of `revision` as open or as walled. */
  function createOpenToggle({ name, open }, index, revision) {
    const id = createRequestId(); // A double tap saves once.
    const onclick = () => sendEdit("set open", { id, index, revision, is_open: !open });
    return createElement("button", "Open", { ariaLabel: `${name} is open`, ariaPressed: String(open), onclick });
  }

  /**
   * List the `entries` that are on the current floor, each with a button that sends `action` with its index.
   * @param {(name: string) => boolean | Promise<boolean>} confirmRemoval Nothing is sent unless it returns true.
   * @param {(entry: object, index: number, revision: string) => HTMLElement} [createControl] Adds a control to each entry.
   */
  function drawEntryList(list, entries, action, confirmRemoval, createControl) {
    const { revision } = plan.site.editor; // An index is valid only in the revision that it was listed from.
    const items = entries.flatMap(({ name, floor }, index) => {
      if (floor !== plan.floor.number) return [];
      const id = createRequestId();
      let isConfirming = false; // A double tap opens one dialog.
      const onclick = async () => {
        if (isConfirming) return;
        isConfirming = true;
        let isConfirmed = false;
        await runAction(async () => (isConfirmed = await confirmRemoval(name)));
        isConfirming = false;
        if (isConfirmed) sendEdit(action, { id, index, revision });
      };
      const item = createElement("li");
      item.append(createElement("b", name));
      if (createControl) item.append(createControl(entries[index], index, revision));
      item.append(createElement("button", "Remove", { ariaLabel: `Remove ${name}`, onclick }));
      return [item];
    });
    list.replaceChildren(...items);
  }

  /** Draw one estimate of `radiofix learn`: its radius, a line from the position that it corrects, and a marker to drag. */
  function drawEstimateMarker({ name, position_m, radius_m, given_m }) {
    const centre = plan.toMap(position_m);
    const style = { color: ESTIMATE_COLOUR, weight: 1, dashArray: "4 4", fillOpacity: 0.05, interactive: false };
    L.circle(centre, { radius: radius_m, ...style }).addTo(estimateLayer);
    if (given_m) L.polyline([plan.toMap(given_m), centre], style).addTo(estimateLayer);
    const marker = L.marker(centre, { icon: L.divIcon({ className: "estimate", iconSize: [22, 22] }), draggable: true });
    marker.on("dragend", () => plan.onAnchorDrag(name, plan.toSite(marker.getLatLng())));
    marker.bindTooltip(createElement("span", `${name}?`), { permanent: true, className: "label", direction: "bottom" });
    marker.addTo(estimateLayer);
  }

  /** Return the site coordinates nearest to the centre of the view, on a grid of PLACE_SPACING_PX, that no anchor occupies. */
  function findFreePosition() {
    const { map } = plan;
    const occupiedPoints = plan.site.anchors
      .filter(({ floor, x }) => floor === plan.floor.number && x !== null)
      .map(({ x, y }) => map.latLngToContainerPoint(plan.toMap([x, y])));
    const centre = map.getSize().divideBy(2);
    const createOffsets = (halfSizePx) => {
      const stepCount = Math.max(0, Math.floor(halfSizePx / PLACE_SPACING_PX - 0.5));
      return Array.from({ length: 2 * stepCount + 1 }, (_, index) => (index - stepCount) * PLACE_SPACING_PX);
    };
    const freePoint = createOffsets(centre.x)
      .flatMap((right) => createOffsets(centre.y).map((down) => centre.add([right, down])))
      .sort((first, second) => first.distanceTo(centre) - second.distanceTo(centre))
      .find((point) => occupiedPoints.every((occupied) => occupied.distanceTo(point) > PLACE_SPACING_PX / 2));
    return plan.toSite(map.containerPointToLatLng(freePoint ?? centre));
  }

  /** List the floor's anchors that have an estimate, each with Accept, and those that have no position at all, with Place. */
  function drawEstimates() {
    estimateLayer.clearLayers();
    const estimates = new Map(plan.site.editor.estimates.map((estimate) => [estimate.name, estimate]));
    const anchors = plan.site.anchors.filter(({ name, floor, x }) => floor === plan.floor.number && (estimates.has(name) || x === null));
    const items = anchors.map(({ name }) => {
      const estimate = estimates.get(name);
      if (estimate) drawEstimateMarker(estimate);
      const label = estimate ? "Accept" : "Place";
      const id = createRequestId(); // A double tap saves once.
      const onclick = () => sendEdit("move", { id, text: name, points: [estimate?.position_m ?? findFreePosition()] });
      const item = createElement("li");
      const title = createElement("b", name);
      title.append(createElement("small", estimate ? ` ± ${estimate.radius_m.toFixed(1)} m` : " has no position"));
      item.append(title, createElement("button", label, { ariaLabel: `${label} ${name}`, onclick }));
      return item;
    });
    getById("estimate-list").replaceChildren(...items);
    getById("estimate-hint").hidden = !anchors.some(({ name }) => estimates.has(name));
    getById("place-hint").hidden = anchors.every(({ name }) => estimates.has(name));
    getById("estimates").hidden = !items.length;
  }

  /** Label the Undo or Redo button with its operation, and bind it to that operation's id. */
  function drawHistoryButton(direction, label) {
    const button = getById(`edit-${direction}`);
    const operation = plan.site.editor[direction];
    setText(button, operation ? `${label}: ${operation.description}` : label);
    button.disabled = !operation;
    button.onclick = () => {
      if (performance.now() - historyTapMs < DOUBLE_TAP_MS) return;
      historyTapMs = performance.now();
      runOperation(() => postRequest(`edit/${direction}`, { id: operation.id }));
    };
  }

  plan.map.on("click", ({ latlng }) => {
    const maxPoints = TOOLS[toolName]?.maxPoints;
    if (!maxPoints) return;
    const point = plan.toSite(latlng);
    points = [...points, toolName === "room" ? snapToCorners(point) : point].slice(-maxPoints);
    drawSketch();
  });
  plan.onAnchorDrag = (name, position) => sendEdit("move", { text: name, points: [position] });
  for (const button of document.querySelectorAll("[data-tool]")) button.onclick = () => selectTool(button.dataset.tool);
  getById("edit-cancel").onclick = () => selectTool(null);
  getById("edit-form").onsubmit = async (event) => {
    event.preventDefault();
    if (isSaving || !toolName) return;
    const id = formRequestId;
    isSaving = true;
    drawSketch();
    const isSaved = await sendEdit(toolName, { id, text: getById("edit-text").value, points });
    isSaving = false;
    if (isSaved && id === formRequestId) {
      selectTool(null);
      historyTapMs = performance.now(); // Undo appears where Save was.
    }
    drawSketch();
  };
  getById("plan-image").onchange = ({ target }) => {
    const [file] = target.files;
    if (!file) return;
    // A floor that is still being added is shown before this request is sent.
    runOperation(() => {
      const query = new URLSearchParams({ id: createRequestId(), revision: plan.site.editor.revision });
      return postRequest(`plan/${plan.floor.number}?${query}`, file);
    });
    target.value = ""; // Choosing the same file again, for another floor, must fire `change` again.
  };
  selectTool(null);

  return {
    getLinkLabel: () => "editing",
    onFloorDrawn() {
      if (sketchFloorNumber !== plan.floor.number) points = [];
      sketchFloorNumber = plan.floor.number;
      drawSketch();
      drawEntryList(getById("room-list"), plan.site.zones, "remove room", confirmRoomRemoval, createOpenToggle);
      drawEntryList(getById("anchor-list"), plan.site.anchors, "remove anchor", confirmAnchorRemoval);
      drawEstimates();
      drawHistoryButton("undo", "Undo");
      drawHistoryButton("redo", "Redo");
      drawForecast();
    },
  };
}
