/** @file Selects the tags and anchors of a large site by name, zone and state, and counts them. */
import { createElement, fillList, getById, setText } from "./dom.js";
import { PROBLEM_STATUSES } from "./tags.js";

/** A site with at most this many tags and anchors fits the side panel, and needs no filter. */
const MAX_UNFILTERED_TAGS = 12;
const MAX_UNFILTERED_ANCHORS = 24;
/** The anchor states that need an operator's attention, the most urgent first. */
const PROBLEM_ANCHOR_STATES = ["dead", "unheard", "moved?", "changed"];
const collator = new Intl.Collator(undefined, { numeric: true });

/** Return `items` with the states in `problemStates` first and in that order, and otherwise by name. */
function sortProblemsFirst(items, getName, getState, problemStates) {
  const getRank = (item) => (problemStates.includes(getState(item)) ? problemStates.indexOf(getState(item)) : problemStates.length);
  return items.toSorted((a, b) => getRank(a) - getRank(b) || collator.compare(getName(a), getName(b)));
}

/** Return a Map from each distinct value in `values` to the number of times that it occurs. */
const countValues = (values) => new Map([...Map.groupBy(values, (value) => value)].map(([value, group]) => [value, group.length]));

/** Give `select` an option for each of `values` after its first, and keep the selected one. An open menu stays open. */
function setOptions(select, values) {
  const selectedValue = select.value;
  const allValues = [...new Set([...values, selectedValue])].filter(Boolean);
  if (String(allValues) === String([...select.options].slice(1).map((option) => option.value))) return;
  select.replaceChildren(select.options[0], ...allValues.map((value) => createElement("option", value, { value })));
  select.value = selectedValue;
}

/**
 * Connect the filter's controls.
 * @param {import("./plan.js").Plan} plan
 * @param {() => void} onChange Called when the user has changed the filter.
 * @returns {(state: object) => {tags: object[], anchors: string[][], isFiltered: boolean}} Draws the counts of a state,
 *   and returns its matching tags and anchors.
 */
export function startFilters(plan, onChange) {
  const [searchInput, zoneSelect, stateSelect] = ["search", "zone-filter", "state-filter"].map(getById);
  searchInput.oninput = zoneSelect.onchange = stateSelect.onchange = onChange;
  const toggleSelection = (select, value) => {
    select.value = select.value === value ? "" : value;
    onChange();
  };

  function drawProblemButtons(tagCounts, anchorCounts) {
    const describe = (counts, states, noun) =>
      states.filter((state) => counts.has(state)).map((state) => [state, `${counts.get(state)} ${noun}${counts.get(state) === 1 ? "" : "s"} ${state}`]);
    const problems = [...describe(anchorCounts, PROBLEM_ANCHOR_STATES, "anchor"), ...describe(tagCounts, PROBLEM_STATUSES, "tag")];
    const container = getById("problems");
    while (container.children.length > problems.length) container.lastChild.remove();
    problems.forEach(([state, text], index) => {
      const button = container.children[index] ?? container.appendChild(createElement("button", "", { className: "pill" }));
      setText(button, text);
      Object.assign(button, { ariaPressed: stateSelect.value === state, onclick: () => toggleSelection(stateSelect, state) });
      button.dataset.state = state;
    });
  }

  function drawZoneCounts(zoneNames, tags) {
    const counts = countValues(tags.filter((tag) => tag.status !== "away").map((tag) => tag.zone));
    const createRow = (title) => ({
      title,
      pill: String(counts.get(title) ?? 0),
      isSelected: zoneSelect.value === title,
      onSelect: () => toggleSelection(zoneSelect, title),
    });
    fillList(getById("zone-counts"), zoneNames.map(createRow));
  }

  return ({ tags, anchors }) => {
    const isLarge = tags.length > MAX_UNFILTERED_TAGS || anchors.length > MAX_UNFILTERED_ANCHORS;
    getById("filters").hidden = !isLarge;
    if (!isLarge) return { tags, anchors, isFiltered: false };
    const zoneNames = [...new Set([...plan.site.zones.map((zone) => zone.name), ...tags.map((tag) => tag.zone)])];
    const sortedZoneNames = zoneNames.filter(Boolean).sort(collator.compare);
    const tagCounts = countValues(tags.map((tag) => tag.status));
    const anchorCounts = countValues(anchors.map(([, state]) => state));
    setOptions(zoneSelect, sortedZoneNames);
    setOptions(stateSelect, ["ok", "coasting", ...PROBLEM_STATUSES, ...(anchors.length ? PROBLEM_ANCHOR_STATES : [])]);
    drawProblemButtons(tagCounts, anchorCounts);
    drawZoneCounts(sortedZoneNames, tags);

    const searchText = searchInput.value.trim().toLowerCase();
    const matches = (name, zone, state) =>
      name.toLowerCase().includes(searchText) && ["", zone].includes(zoneSelect.value) && ["", state].includes(stateSelect.value);
    const matchingTags = tags.filter((tag) => matches(tag.tag, tag.zone, tag.status));
    const matchingAnchors = anchors.filter(([name, state]) => matches(name, plan.site.anchor_zones[name], state));
    return {
      tags: sortProblemsFirst(matchingTags, (tag) => tag.tag, (tag) => tag.status, PROBLEM_STATUSES),
      anchors: sortProblemsFirst(matchingAnchors, ([name]) => name, ([, state]) => state, PROBLEM_ANCHOR_STATES),
      isFiltered: Boolean(searchText || zoneSelect.value || stateSelect.value),
    };
  };
}
