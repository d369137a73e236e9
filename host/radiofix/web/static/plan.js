/** @file One floor of the site on a Leaflet map whose unit is the metre, oriented like the floor's image. */
import { token } from "./api.js";
import { addLabel, getById } from "./dom.js";
import { INACTIVE_COLOUR, TagLayer } from "./tags.js";

const HEAT_COLOUR = "#ea580c";
const WALL_STYLE = { color: "#334155", weight: 3, interactive: false };
const RACK_STYLE = { stroke: false, fillColor: "#a8a29e", fillOpacity: 0.55, interactive: false };
const OPEN_ZONE_DASHES = "5 6";
/** The map's controls are along its top edge, and must not cover the floor. */
const CONTROL_HEIGHT_PX = 48;
/** With more anchors in view, only those with a problem keep their labels. */
const MAX_LABELLED_ANCHORS = 30;
/** With more zones on a floor, a label that is wider than its zone is hidden. */
const MAX_ALWAYS_LABELLED_ZONES = 20;
/** 8 px a metre, at which the labels of anchors 10 m apart are shown. */
const ANCHOR_ZOOM = 3;

/** Return the number that the URL's fragment stores under `key`, or null. */
function readViewParameter(key) {
  const value = new URLSearchParams(location.hash.slice(1)).get(key);
  return value === null ? null : Number(value);
}

/** Store `value` under `key` in the URL's fragment, so that it survives a reload. Null deletes the key. */
function writeViewParameter(key, value) {
  const parameters = new URLSearchParams(location.hash.slice(1));
  if (value === null) parameters.delete(key);
  else parameters.set(key, value);
  history.replaceState(null, "", `#${parameters}`);
}

/** The map. Site coordinates are `[x, y]` in metres. */
export class Plan {
  /** The floor that is shown: an element of `site.floors`. */
  floor = null;
  /** The node number of the tag that the map follows, or null. */
  followedNode = readViewParameter("follow");
  /** @type {?() => void} Called after a floor has been drawn. */
  onFloorDrawn = null;
  /** @type {?(name: string, position: number[]) => void} If set, anchors can be dragged. */
  onAnchorDrag = null;
  #zonePolygons = [];
  #anchorMarkers = new Map();
  #siteGroup = L.featureGroup();

  /** @param {object} site The response of `GET /site`. */
  constructor(site) {
    this.site = site;
    const zoomOptions = { minZoom: -3, maxZoom: 10, zoomSnap: 0.1 };
    this.map = L.map("map", { crs: L.CRS.Simple, preferCanvas: true, attributionControl: false, ...zoomOptions });
    L.control.scale({ imperial: false, position: "bottomright" }).addTo(this.map);
    this.#siteGroup.addTo(this.map);
    this.tagLayer = new TagLayer(this);
    this.map.whenReady(() => this.map.on("moveend", () => this.#hideCrowdedLabels())); // Until then, labels have no element.
    this.map.createPane("image").style.zIndex = 300;
    this.map.on("mousemove", ({ latlng }) => {
      const [x, y] = this.toSite(latlng);
      getById("pointer").textContent = `x ${x.toFixed(1)} m, y ${y.toFixed(1)} m`;
    });
    new ResizeObserver(() => this.map.invalidateSize()).observe(getById("map"));
  }

  /** Convert site coordinates to Leaflet's `[lat, lng]`. */
  toMap([x, y]) {
    const [[xRight, xDown], [yRight, yDown]] = this.floor.axes;
    return [-(x * xDown + y * yDown), x * xRight + y * yRight];
  }

  /** Convert a Leaflet LatLng to site coordinates. */
  toSite({ lat, lng }) {
    return this.floor.axes.map(([right, down]) => lng * right - lat * down);
  }

  /** Return the floor whose number is `number`, or undefined. */
  findFloor(number) {
    return this.site.floors.find((floor) => floor.number === number);
  }

  /** Show the floor that the URL names, or else the lowest. */
  restoreView() {
    this.showFloor(this.findFloor(readViewParameter("floor")) ?? this.site.floors[0]);
  }

  /**
   * Replace the site, and keep the followed tag. The viewport is kept unless the floor or its image changes.
   * @param {object} site The response of `GET /site`.
   * @param {number} [floorNumber] The floor to show.
   */
  setSite(site, floorNumber = this.floor.number) {
    this.site = site;
    const floor = this.findFloor(floorNumber) ?? site.floors[0];
    this.showFloor(floor, JSON.stringify(floor) !== JSON.stringify(this.floor));
  }

  /** @param {?number} node The tag to follow, or null for none. */
  setFollowedNode(node) {
    this.followedNode = node;
    writeViewParameter("follow", node);
  }

  /**
   * Draw a floor's image, zones, racks, walls and anchors.
   * @param {object} floor An element of `site.floors`.
   * @param {boolean} [fitViewport] Whether to zoom to the whole floor.
   */
  showFloor(floor, fitViewport = true) {
    this.floor = floor;
    writeViewParameter("floor", floor.number);
    this.#zonePolygons = [];
    this.#anchorMarkers.clear();
    this.#siteGroup.clearLayers();
    this.tagLayer.clear();
    const isOnFloor = (entry) => entry.floor === floor.number;
    const toMapPoints = (points) => points.map((point) => this.toMap(point));
    if (floor.plan) {
      const url = `plan/${floor.number}?${new URLSearchParams({ file: floor.file, token })}`;
      L.imageOverlay(url, floor.plan.map(([right, down]) => [-down, right]), { pane: "image" }).addTo(this.#siteGroup);
    }
    const style = { color: INACTIVE_COLOUR, weight: 1.5, fillColor: "white", fillOpacity: floor.plan ? 0.1 : 1 };
    for (const zone of this.site.zones.filter(isOnFloor)) {
      const dashArray = zone.open ? OPEN_ZONE_DASHES : null;
      const polygon = L.polygon(toMapPoints(zone.polygon), { ...style, dashArray, interactive: false });
      this.#zonePolygons.push(addLabel(polygon, zone.name, "zone", "center").addTo(this.#siteGroup));
    }
    for (const rack of this.site.racks.filter(isOnFloor)) L.polygon(toMapPoints(rack.polygon), RACK_STYLE).addTo(this.#siteGroup);
    for (const wall of this.site.walls.filter(isOnFloor)) L.polyline(toMapPoints(wall.points), WALL_STYLE).addTo(this.#siteGroup);
    for (const anchor of this.site.anchors.filter(isOnFloor)) if (anchor.x !== null) this.#addAnchor(anchor);
    const contentBounds = this.#siteGroup.getBounds();
    const bounds = contentBounds.isValid() ? contentBounds : L.latLngBounds([0, 0], [10, 10]);
    if (fitViewport) this.map.invalidateSize().fitBounds(bounds.pad(0.07), { animate: false, paddingTopLeft: [0, CONTROL_HEIGHT_PX] });
    this.#drawAxes(bounds);
    this.#hideCrowdedLabels();
    this.onFloorDrawn?.();
  }

  /**
   * Return a layer that draws a heat map on a square grid.
   * The centres are rounded, so edges are computed from grid indices: adjacent cells then share an edge exactly.
   * @param {{centre: number[], opacity: number}[]} cells Centres in site coordinates, and opacities from 0 to 1.
   * @param {number} cellSizeM The grid's step.
   */
  createHeatMap(cells, cellSizeM) {
    const createCell = ({ centre, opacity }) => {
      const origin = cells[0].centre;
      const indices = centre.map((value, axis) => Math.round((value - origin[axis]) / cellSizeM));
      const getCorner = (offset) => this.toMap(indices.map((index, axis) => origin[axis] + (index + offset) * cellSizeM));
      const style = { stroke: false, fillColor: HEAT_COLOUR, fillOpacity: opacity, interactive: false };
      return L.rectangle([getCorner(-0.5), getCorner(0.5)], style);
    };
    return L.layerGroup(cells.map(createCell));
  }

  /** Draw the tags that are on this floor, and colour the anchors by their state. */
  draw({ tags, anchors }) {
    this.#panToTag(tags.find((tag) => tag.node === this.followedNode));
    for (const [name, state] of anchors) {
      const marker = this.#anchorMarkers.get(name);
      if (!marker || marker.getElement().dataset.state === state) continue;
      marker.getElement().dataset.state = marker.getTooltip().getElement().dataset.state = state;
    }
    this.tagLayer.draw(tags);
  }

  /** Switch to the floor of the anchor `name`, and centre the map on it. */
  showAnchor(name) {
    const anchor = this.site.anchors.find((entry) => entry.name === name);
    if (anchor.x === null) return;
    this.setFollowedNode(null);
    if (anchor.floor !== this.floor.number) this.showFloor(this.findFloor(anchor.floor));
    this.map.setView(this.toMap([anchor.x, anchor.y]), Math.max(this.map.getZoom(), ANCHOR_ZOOM));
  }

  /** Hide the labels of anchors and zones that would overlap at this zoom. */
  #hideCrowdedLabels() {
    const viewBounds = this.map.getBounds();
    const anchorCount = [...this.#anchorMarkers.values()].filter((marker) => viewBounds.contains(marker.getLatLng())).length;
    getById("map").classList.toggle("many-anchors", anchorCount > MAX_LABELLED_ANCHORS);
    if (this.#zonePolygons.length <= MAX_ALWAYS_LABELLED_ZONES) return;
    const getWidthPx = (bounds) => (bounds.getEast() - bounds.getWest()) * 2 ** this.map.getZoom();
    const labels = this.#zonePolygons.map((polygon) => polygon.getTooltip().getElement());
    const areTooWide = this.#zonePolygons.map((polygon, index) => labels[index].offsetWidth > getWidthPx(polygon.getBounds()));
    labels.forEach((label, index) => label.classList.toggle("too-wide", areTooWide[index]));
  }

  #addAnchor({ name, x, y }) {
    const draggable = Boolean(this.onAnchorDrag);
    const icon = L.divIcon({ className: "anchor", iconSize: draggable ? [22, 22] : [12, 12] });
    const marker = L.marker(this.toMap([x, y]), { icon, interactive: draggable, draggable });
    marker.on("dragend", () => this.onAnchorDrag(name, this.toSite(marker.getLatLng())));
    this.#anchorMarkers.set(name, addLabel(marker, name, "anchor-name", "bottom").addTo(this.#siteGroup));
  }

  /** Draw the x and y axes at the origin, or at the corner of `bounds` if the origin is not inside. */
  #drawAxes(bounds) {
    const [first, second] = [bounds.getSouthWest(), bounds.getNorthEast()].map((corner) => this.toSite(corner));
    const lengthM = Math.max(...[0, 1].map((axis) => Math.abs(first[axis] - second[axis]))) / 14;
    const corner = [0, 1].map((axis) => Math.min(first[axis], second[axis]) - lengthM / 3);
    const [x, y] = bounds.pad(-0.02).contains([0, 0]) ? [0, 0] : corner;
    const style = { color: "#64748b", weight: 1.5, interactive: false };
    for (const [name, end] of [["x", [x + lengthM, y]], ["y", [x, y + lengthM]]]) {
      L.polyline([this.toMap([x, y]), this.toMap(end)], style).addTo(this.#siteGroup);
      const tip = L.circleMarker(this.toMap(end), { ...style, radius: 8, fillColor: "white", fillOpacity: 1 });
      addLabel(tip, name, "", "center").addTo(this.#siteGroup);
    }
  }

  /** Switch to the floor of `tag`, and pan until it is in view. */
  #panToTag(tag) {
    const floor = this.findFloor(tag?.floor);
    if (!floor || tag.x === null) return;
    if (floor !== this.floor) this.showFloor(floor);
    this.map.panInside(this.toMap([tag.x, tag.y]), { padding: [60, 60] });
  }
}
