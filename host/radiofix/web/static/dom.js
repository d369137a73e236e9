/** @file DOM helpers. Users' names reach the page only as text nodes, never as markup. */
import { RequestError } from "./api.js";

/**
 * Return the element whose id is `id`.
 * @param {string} id
 */
export const getById = (id) => document.getElementById(id);

/**
 * Create an element.
 * @param {string} tagName
 * @param {string} [text]
 * @param {object} [properties] DOM properties to assign.
 * @returns {HTMLElement}
 */
export function createElement(tagName, text = "", properties = {}) {
  return Object.assign(document.createElement(tagName), { textContent: text }, properties);
}

/**
 * Set an element's text. Unchanged text is not written, so that a selection in it survives.
 * @param {HTMLElement} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Set a status pill's text, and the `data-state` attribute that selects its colour.
 * @param {HTMLElement} element
 * @param {string} state
 */
export function setPill(element, state) {
  setText(element, state);
  element.dataset.state = state;
}

/** Make Enter and Space click the element that has the focus, as they do a button. */
function clickOnKey(event) {
  if (!["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  event.currentTarget.click();
}

/**
 * Show `rows` in `list`. Items are reused, so that focus and a click in progress survive an update.
 * @param {HTMLUListElement} list
 * @param {{title: string, pill: string, detail?: string, colour?: string, isSelected?: boolean, onSelect?: () => void, isMuted?: boolean}[]} rows
 *   A row that has `onSelect` is a toggle button.
 */
export function fillList(list, rows) {
  while (list.children.length > rows.length) list.lastChild.remove();
  rows.forEach(({ title, pill, detail = "", colour, isSelected, onSelect, isMuted = false }, index) => {
    if (index === list.children.length) {
      const parts = [createElement("b"), createElement("span", "", { className: "pill" }), createElement("small")];
      list.appendChild(createElement("li")).append(...parts);
    }
    const item = list.children[index];
    const [titleElement, pillElement, detailElement] = item.children;
    setText(titleElement, title);
    setPill(pillElement, pill);
    setText(detailElement, detail);
    item.classList.toggle("muted", isMuted);
    if (onSelect) Object.assign(item, { tabIndex: 0, role: "button", ariaPressed: isSelected, onclick: onSelect, onkeydown: clickOnKey });
    if (colour) item.style.setProperty("--colour", colour);
  });
}

/**
 * Show `message` in the error banner, which stays in view when the side panel scrolls.
 * @param {string} message An empty string hides the banner.
 */
export function showError(message) {
  setText(getById("error"), message);
}

/**
 * Run an action that the user asked for. A failed request is shown in the error banner until an action succeeds.
 * @param {() => Promise<unknown>} action
 * @returns {Promise<boolean>} Whether the action succeeded.
 */
export async function runAction(action) {
  try {
    await action();
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    showError(error.message);
    return false;
  }
  showError("");
  return true;
}

/** Attach a permanent text label to the Leaflet `layer`, and return the layer. */
export function addLabel(layer, text, className, direction, offset = [0, 0]) {
  return layer.bindTooltip(createElement("span", text), { permanent: true, className: `label ${className}`, direction, offset });
}
