/** @file Draws the tags of one floor: each as a dot with its radius and trail, or as clusters where they are many. */
import { addLabel, createElement } from "./dom.js";

export const INACTIVE_COLOUR = "#94a3b8";
const TAG_COLOURS = ["#2563eb", "#ea580c", "#059669", "#c026d3", "#0891b2", "#ca8a04", "#e11d48", "#7c3aed"];
/** The statuses that need an operator's attention, the most urgent first. */
export const PROBLEM_STATUSES = ["stale", "away", "unknown", "outside", "doubtful"];
/** With more tags in view, their labels and radii would hide the plan. */
const MAX_LABELLED_TAGS = 30;
/** The side of the grid cell whose tags form a cluster. It leaves a gap between two markers. */
const CLUSTER_CELL_PX = 56;
const CLUSTER_MARKER_PX = 30;
/** A click on a cluster magnifies it four times, which splits its cell into 16. */
const CLUSTER_ZOOM_STEP = 2;
/** The opacity factor and the trail length of a tag that is not the followed one. */
const DIMMED_OPACITY = 0.12;
const DIMMED_TRAIL_LENGTH = 4;

/** @param {{node: number}} tag */
export const getTagColour = ({ node }) => TAG_COLOURS.at((node - 1001) % TAG_COLOURS.length); // Tags start at 1001.

/** Remove from `entries`, a Map of arrays of layers, and from `group`, each entry whose key is not in `keptKeys`. */
function removeStaleLayers(entries, keptKeys, group) {
  for (const [key, layers] of entries) {
    if (keptKeys.has(key)) continue;
    layers.forEach((layer) => group.removeLayer(layer));
    entries.delete(key);
  }
}

/** The tags on a plan. */
export class TagLayer {
  /** @type {?(node: number) => void} Called when a tag's dot is clicked. */
  onTagClick = null;
  #plan;
  #group = L.layerGroup();
  /** By node number: the radius, the trail and the dot. */
  #layersByNode = new Map();
  /** By grid cell: the marker, as an array of one. */
  #markersByCell = new Map();

  /** @param {import("./plan.js").Plan} plan */
  constructor(plan) {
    this.#plan = plan;
    this.#group.addTo(plan.map);
    plan.map.createPane("clusters").style.zIndex = 660; // Above the labels, which are at 650.
  }

  /** Remove every tag. */
  clear() {
    this.#group.clearLayers();
    this.#layersByNode.clear();
    this.#markersByCell.clear();
  }

  /** Draw those of `tags` that are on the plan's floor. If they are many, only those in view are drawn. */
  draw(tags) {
    const { map, floor, followedNode } = this.#plan;
    const viewBounds = map.getBounds();
    let visibleTags = tags.filter((tag) => tag.x !== null && tag.floor === floor.number);
    if (visibleTags.length > MAX_LABELLED_TAGS) {
      visibleTags = visibleTags.filter((tag) => viewBounds.contains(this.#getPosition(tag)));
    }
    const isCrowded = visibleTags.length > MAX_LABELLED_TAGS;
    const getCell = (tag) => {
      if (!isCrowded || tag.node === followedNode) return tag.node;
      return String(map.project(this.#getPosition(tag)).divideBy(CLUSTER_CELL_PX).floor());
    };
    const cells = [...Map.groupBy(visibleTags, getCell)];
    const singleTags = cells.flatMap(([, members]) => (members.length === 1 ? members : []));
    const clusters = new Map(cells.filter(([, members]) => members.length > 1));
    removeStaleLayers(this.#layersByNode, new Set(singleTags.map((tag) => tag.node)), this.#group);
    removeStaleLayers(this.#markersByCell, clusters, this.#group);
    map.getContainer().classList.toggle("crowded", isCrowded);
    const dimOthers = isCrowded || tags.some((tag) => tag.node === followedNode);
    for (const tag of singleTags) this.#drawTag(tag, dimOthers);
    for (const [cell, members] of clusters) this.#drawCluster(cell, members);
  }

  #getPosition({ x, y }) {
    return this.#plan.toMap([x, y]);
  }

  #addTagLayers({ node }) {
    const dot = L.circleMarker([0, 0], { radius: 7, color: "white", weight: 2 }).on("click", () => this.onTagClick?.(node));
    const layers = [
      L.circle([0, 0], { radius: 1, weight: 1, interactive: false }),
      L.polyline([], { weight: 2.5, opacity: 0.45, interactive: false }),
      addLabel(dot, "", "tag", "top", [0, -3]),
    ];
    layers.forEach((layer) => layer.addTo(this.#group));
    this.#layersByNode.set(node, layers);
    return layers;
  }

  #drawTag(tag, dimOthers) {
    const [radius, trail, dot] = this.#layersByNode.get(tag.node) ?? this.#addTagLayers(tag);
    const position = this.#getPosition(tag);
    const isOk = tag.status === "ok";
    const isFollowed = tag.node === this.#plan.followedNode;
    const isDimmed = dimOthers && !isFollowed;
    const color = ["away", "stale"].includes(tag.status) ? INACTIVE_COLOUR : getTagColour(tag);
    const opacity = isDimmed ? DIMMED_OPACITY : 1;
    radius.setLatLng(position).setRadius(tag.radius);
    radius.setStyle({ color, opacity: 0.5 * opacity, fillOpacity: 0.08 * opacity, dashArray: isOk ? null : "4 4" });
    const trailPoints = tag.trail.slice(isDimmed ? -DIMMED_TRAIL_LENGTH : 0);
    trail.setLatLngs(trailPoints.map((point) => this.#plan.toMap(point))).setStyle({ color });
    const label = dot.getTooltip();
    label.getContent().textContent = tag.tag;
    label.getElement().classList.toggle("followed", isFollowed);
    dot.setLatLng(position).setRadius(isFollowed ? 10 : 7);
    dot.setStyle({ color: isFollowed ? "#0f172a" : "white", fillColor: color, fillOpacity: isOk ? 1 : 0.45 });
  }

  #addClusterMarker(cell) {
    const { map } = this.#plan;
    const icon = L.divIcon({ className: "cluster", iconSize: [CLUSTER_MARKER_PX, CLUSTER_MARKER_PX], html: createElement("span") });
    const marker = L.marker([0, 0], { icon, pane: "clusters" }).addTo(this.#group);
    marker.on("click", () => map.setView(marker.getLatLng(), map.getZoom() + CLUSTER_ZOOM_STEP));
    this.#markersByCell.set(cell, [marker]);
    return [marker];
  }

  #drawCluster(cell, members) {
    const [marker] = this.#markersByCell.get(cell) ?? this.#addClusterMarker(cell);
    const getMean = (axis) => members.reduce((sum, tag) => sum + tag[axis], 0) / members.length;
    const problemCount = members.filter((tag) => PROBLEM_STATUSES.includes(tag.status)).length;
    const element = marker.setLatLng(this.#plan.toMap([getMean("x"), getMean("y")])).getElement();
    element.firstChild.textContent = members.length;
    element.title = `${members.length} tags, ${problemCount} with a problem`;
    element.classList.toggle("problem", problemCount > 0);
  }
}
