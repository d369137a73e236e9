/** @file The entry point: polls the server's state, ages it by the browser's clock, and draws it. */
import { RequestError, getJson } from "./api.js";
import { createElement, fillList, getById, setPill, setText } from "./dom.js";
import { startEditor } from "./editor.js";
import { startFilters } from "./filters.js";
import { startHistory } from "./history.js";
import { Plan } from "./plan.js";
import { startReplay } from "./replay.js";
import { startSurvey } from "./survey.js";
import { getTagColour } from "./tags.js";
import { formatAge, startStopwatch } from "./time.js";

/**
 * The hooks by which a mode (survey, replay, editor) extends the page. All are optional.
 * @typedef {object} Mode
 * @property {(state: object) => void} [draw] Receives the result of `getAgedState`.
 * @property {() => void} [onFloorDrawn] Called after the floor or the site has been redrawn.
 * @property {() => number | null} [getTime] The time in the log to request, in seconds since the epoch.
 * @property {(state: object) => string | undefined} [getLinkLabel] Replaces "live" in the header.
 * @property {() => boolean} [isFinished] True slows the polling, and keeps the mode's label when the server has gone.
 */

const POLL_INTERVAL_MS = 400;
/** A finished page still polls, since the command may be started again, as to resume a walk. */
const FINISHED_POLL_INTERVAL_MS = 2000;
const REDRAW_INTERVAL_MS = 1000;
/** A snapshot that is older than this is not shown as current. It is also the timeout of a poll. */
const MAX_STATE_AGE_S = 5;
const MAX_EVENT_COUNT = 6;
/** A longer list is cut, and the filters reach the rest. */
const MAX_LISTED_ROWS = 50;
/** On a narrower map, the legend starts collapsed. */
const MIN_LEGEND_MAP_WIDTH_PX = 600;
const EVENT_VERBS = { enter: "entered", leave: "left", away: "is away" };
const MODE_STARTERS = { survey: startSurvey, rooms: startSurvey, walk: startSurvey, replay: startReplay, edit: startEditor };

const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

/** @param {RequestError} error */
const describeFailure = (error) => (error.status === 401 ? "no access: open the new address" : "no connection");

/** Request the site's description until the server answers. */
async function waitForSite() {
  for (;;) {
    try {
      return await getJson("site");
    } catch (error) {
      setPill(getById("link"), describeFailure(error));
      await sleep(REDRAW_INTERVAL_MS);
    }
  }
}

const plan = new Plan(await waitForSite());
const modeName = plan.site.mode;
/** @type {Mode} */
const mode = MODE_STARTERS[modeName]?.(plan) ?? {};
const historyPanel = startHistory(plan);
const applyFilters = startFilters(plan, drawPage);
/** The last state that the server sent, with a stopwatch that started when it was requested. */
let snapshot = null;
/** Why the last poll failed, or null. */
let pollError = null;

/**
 * Return the last snapshot as of now. `elapsed_s` is its age, and has been added to `t` and to each tag's `age_s`.
 * Unless `is_current`, tags are stale and anchors unknown. A replayed moment does not age.
 */
function getAgedState() {
  const { state, getElapsedS } = snapshot;
  if (modeName === "replay") return { ...state, elapsed_s: 0, is_current: true };
  const elapsedS = (state.snapshot_age_s ?? 0) + getElapsedS();
  const isCurrent = !pollError && elapsedS <= MAX_STATE_AGE_S;
  const ageTag = (tag) => ({
    ...tag,
    age_s: tag.age_s + Math.floor(elapsedS),
    status: isCurrent || tag.status === "away" ? tag.status : "stale",
    pending_zone: isCurrent ? tag.pending_zone : null,
  });
  return {
    ...state,
    elapsed_s: elapsedS,
    is_current: isCurrent,
    t: state.t + elapsedS,
    tags: state.tags.map(ageTag),
    anchors: state.anchors.map(([name, anchorState]) => [name, isCurrent ? anchorState : "unknown"]),
  };
}

/** Return the text of the header's connection pill for an aged state. */
function getLinkLabel(state) {
  const modeLabel = mode.getLinkLabel?.(state);
  if (modeLabel && mode.isFinished?.()) return modeLabel;
  if (pollError) return describeFailure(pollError);
  if (snapshot.getElapsedS() > MAX_STATE_AGE_S) return "no connection";
  if (modeLabel) return modeLabel;
  if (!state.is_current) return "no updates"; // The server's thread answers, but the command's main loop is blocked.
  return state.connected ? "live" : "no gateway";
}

/** Return a tag's zone, floor, position and age as one line. */
function describeTag({ zone, pending_zone, floor, x, y, radius, age_s }) {
  const zoneText = pending_zone ? `${zone ?? "no zone"} → ${pending_zone}?` : zone;
  const floorName = plan.site.floors.length > 1 && plan.findFloor(floor)?.name;
  const position = x !== null && `${x.toFixed(1)}, ${y.toFixed(1)} ± ${radius.toFixed(1)} m`;
  return [zoneText, floorName, position, formatAge(age_s)].filter(Boolean).join(" · ");
}

/** Return how many rows a list shows, or an empty string if it shows all. */
function describeCount(matchCount, totalCount) {
  const matchText = matchCount < totalCount ? `${matchCount} of ${totalCount} match` : "";
  if (matchCount <= MAX_LISTED_ROWS) return matchText;
  return `first ${MAX_LISTED_ROWS}; ${matchText || `${totalCount} in all`}`;
}

/** Follow the tag whose number is `node`, or stop following it. */
function toggleFollowedTag(node) {
  plan.setFollowedNode(plan.followedNode === node ? null : node);
  drawPage();
}

/** Draw the map, the mode's panel and the lists from the aged state. */
function drawPage() {
  if (!snapshot) {
    if (pollError) setPill(getById("link"), describeFailure(pollError));
    return;
  }
  const state = getAgedState();
  const { tags, anchors, isFiltered } = applyFilters(state);
  const followedTags = state.tags.filter((tag) => tag.node === plan.followedNode);
  plan.draw({ tags: [...new Set([...tags, ...followedTags])], anchors: state.anchors });
  mode.draw?.(state);
  historyPanel.draw(state);
  setPill(getById("link"), getLinkLabel(state));
  // A followed tag that the list would omit comes first, so that it can be deselected.
  const omittedTags = followedTags.filter((tag) => !tags.slice(0, MAX_LISTED_ROWS).includes(tag));
  const tagRows = [...omittedTags, ...tags.slice(0, MAX_LISTED_ROWS)].map((tag) => ({
    title: tag.tag,
    pill: tag.status,
    detail: describeTag(tag),
    colour: getTagColour(tag),
    isSelected: tag.node === plan.followedNode,
    onSelect: () => toggleFollowedTag(tag.node),
  }));
  fillList(getById("tags"), tagRows);
  const createAnchorRow = ([title, pill]) => ({ title, pill, isSelected: false, onSelect: () => plan.showAnchor(title) });
  fillList(getById("anchors"), anchors.slice(0, MAX_LISTED_ROWS).map(createAnchorRow));
  setText(getById("tag-count"), describeCount(tags.length, state.tags.length));
  setText(getById("anchor-count"), describeCount(anchors.length, state.anchors.length));
  document.body.classList.toggle("filtered", isFiltered);
  const eventRows = state.events.slice(0, MAX_EVENT_COUNT).map(({ t, tag, event, zone }) => ({
    title: `${tag} ${EVENT_VERBS[event]} ${zone ?? ""}`,
    pill: formatAge(state.t - t),
  }));
  fillList(getById("events"), eventRows);
}

/** Request the state once, and the site too if it has changed. */
async function pollState() {
  const timeS = mode.getTime?.() ?? null;
  const getElapsedS = startStopwatch();
  try {
    const query = new URLSearchParams(Object.entries({ t: timeS, follow: plan.followedNode }).filter(([, value]) => value !== null));
    const state = await getJson(query.size ? `state?${query}` : "state", 1000 * MAX_STATE_AGE_S);
    if (state.version !== plan.site.version) {
      const site = await getJson("site");
      if (site.mode !== modeName) return location.reload(); // Another command now serves this address.
      if (site.version !== plan.site.version) plan.setSite(site);
    }
    snapshot = { state, getElapsedS };
    pollError = null;
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    pollError = error;
  }
  drawPage();
}

/** Draw the site's name and the floor buttons. */
function drawHeader() {
  const { name, note, floors } = plan.site;
  document.title = `${name} · radiofix`;
  setText(getById("name"), name);
  setText(getById("note"), note);
  const createButton = (floor) => {
    const onclick = () => {
      plan.setFollowedNode(null);
      plan.showFloor(floor);
      drawPage();
    };
    return createElement("button", floor.name, { ariaPressed: floor === plan.floor, onclick });
  };
  getById("floors").replaceChildren(...floors.map(createButton));
  getById("floors").hidden = floors.length < 2;
}

document.body.dataset.mode = modeName;
for (const element of document.querySelectorAll("[data-modes]")) {
  element.hidden = !element.dataset.modes.split(" ").includes(modeName);
}
getById("legend").open = getById("map").clientWidth > MIN_LEGEND_MAP_WIDTH_PX;
plan.tagLayer.onTagClick = ["live", "replay"].includes(modeName) ? toggleFollowedTag : null;
plan.onFloorDrawn = () => {
  drawHeader();
  mode.onFloorDrawn?.();
  historyPanel.onFloorDrawn();
};
drawHeader(); // The header's height determines the size of the map.
plan.restoreView();

// Values age while a request is pending too, and at once when a phone wakes.
setInterval(drawPage, REDRAW_INTERVAL_MS);
plan.map.on("zoomend", () => requestAnimationFrame(drawPage)); // Clusters depend on the zoom.
document.addEventListener("visibilitychange", drawPage);
for (;;) await Promise.all([pollState(), sleep(mode.isFinished?.() ? FINISHED_POLL_INTERVAL_MS : POLL_INTERVAL_MS)]);
