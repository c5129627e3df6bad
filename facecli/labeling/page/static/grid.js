// The grid of the open list: its tiles, cursor and selection. It dispatches "selectionchange" and "open" on `events`.

import { clamp, createElement, getElement, isDialogOpen, updateChildren } from "./dom.js";
import { createTile, describeTiles, reportUnreadableTiles } from "./tiles.js";
import { VisibilityTracker } from "./visibility.js";

const PAGE_SIZE = 200;

export const events = new EventTarget();
const container = getElement("faces");
const scroller = getElement("scroller");
const notifyChange = () => events.dispatchEvent(new Event("selectionchange"));
const visibility = new VisibilityTracker(scroller, notifyChange);
const tiles = new Map(); // by face
const pendingFaces = new Set(); // in an action that is being saved
const savedFaces = new Set(); // in a saved action, until the list is loaded again
let faces = [];
let lowConfidenceFaces = new Set();
let selection = new Set();
let shownCount = PAGE_SIZE;
let cursorIndex = 0;
let anchorIndex = 0;

const isAvailable = (face) => !pendingFaces.has(face) && !savedFaces.has(face);
export const isSeen = (face) => visibility.isSeen(tiles.get(face));
export const getFaceCount = () => faces.length;
export const getSelection = () => [...selection];
export const getSeenFaces = () => [...tiles.keys()].filter((face) => isSeen(face) && isAvailable(face));
export const getCursorFace = () => faces[cursorIndex];
export const isCursorInViewport = () => visibility.isInViewport(tiles.get(getCursorFace()));
export const getCursorFaces = () => [getCursorFace()].filter((face) => isSeen(face) && isAvailable(face));
export const getColumnCount = () => getComputedStyle(container).gridTemplateColumns.split(" ").length;

/** Show the faces of `state`. Unless `isNewList`, the selection, the cursor and the scroll position are kept. */
export function showFaces(state, { isNewList, isByDate }) {
  if (isNewList) {
    removeTiles(() => true);
    faces = [];
    selection.clear();
    shownCount = PAGE_SIZE;
    scroller.scrollTop = 0;
  }
  const newFaces = new Set(state.faces);
  const cursorFace = faces.slice(cursorIndex).find((face) => newFaces.has(face)) ?? faces.findLast((face) => newFaces.has(face));
  faces = state.faces;
  lowConfidenceFaces = new Set(state.lowConfidenceFaces);
  selection = selection.intersection(newFaces);
  cursorIndex = anchorIndex = Math.max(0, faces.slice(0, shownCount).indexOf(cursorFace));
  savedFaces.clear();
  container.classList.toggle("by-date", isByDate);
  visibility.startSettling();
  renderTiles();
  if (document.activeElement === document.body && !isDialogOpen()) focusCursor({ preventScroll: true });
}

function removeTiles(predicate) {
  for (const [face, tile] of tiles) {
    if (!predicate(face)) continue;
    visibility.removeTile(tile);
    tiles.delete(face);
  }
}

function renderTiles() {
  const shownFaces = new Set(faces.slice(0, shownCount));
  removeTiles((face) => !shownFaces.has(face));
  const shownTiles = [...shownFaces].map((face, index) => {
    if (!tiles.has(face)) {
      tiles.set(face, createTile(face, (tile) => visibility.markLoaded(tile)));
      visibility.addTile(tiles.get(face));
    }
    tiles.get(face).classList.toggle("low-confidence", lowConfidenceFaces.has(face));
    return Object.assign(tiles.get(face), { ariaPosInSet: index + 1, ariaSetSize: faces.length });
  });
  updateChildren(container, shownTiles);
  const hiddenCount = faces.length - shownFaces.size;
  getElement("show-more").hidden = !hiddenCount;
  getElement("show-more").replaceChildren("Show more ", createElement("small", {}, `(${hiddenCount.toLocaleString("en")} left)`));
  getElement("empty").hidden = faces.length > 0;
  renderSelection();
  describeTiles(shownTiles);
  reportUnreadableTiles();
}

function renderSelection() {
  for (const [face, tile] of tiles) {
    Object.assign(tile, { ariaSelected: selection.has(face), ariaDisabled: !isAvailable(face), tabIndex: face === getCursorFace() ? 0 : -1 });
  }
  notifyChange();
}

export function focusCursor(options) {
  (tiles.get(getCursorFace()) ?? getElement("next-list")).focus(options);
}

export function moveCursor(offset) {
  cursorIndex = clamp(cursorIndex + offset, 0, Math.min(faces.length, shownCount + PAGE_SIZE) - 1);
  if (cursorIndex >= shownCount) showMoreFaces();
  renderSelection();
  focusCursor();
}

export const moveCursorToEdge = (isEnd) => moveCursor((isEnd ? tiles.size - 1 : 0) - cursorIndex);

function showMoreFaces() {
  shownCount += PAGE_SIZE;
  renderTiles();
}

/** Toggle the face at the cursor, or with `isRange` select from the face that was last toggled to it. */
export function toggleSelection(isRange) {
  const range = faces.slice(Math.min(anchorIndex, cursorIndex), Math.max(anchorIndex, cursorIndex) + 1);
  const face = getCursorFace();
  if (isRange) selection = selection.union(new Set(range.filter(isAvailable)));
  else if (tiles.has(face) && !selection.delete(face) && isAvailable(face)) selection.add(face);
  anchorIndex = cursorIndex;
  renderSelection();
}

export function setAllSelected(isSelected) {
  selection = new Set(isSelected ? faces.filter(isAvailable) : []);
  renderSelection();
}

/** Disable `targetFaces` while their action is saved, and move the cursor past them, so that the next key applies. */
export function markPending(targetFaces) {
  const hadFocus = container.contains(document.activeElement);
  for (const face of targetFaces) pendingFaces.add(face);
  selection = selection.difference(pendingFaces);
  const nextIndex = faces.slice(0, shownCount).findIndex((face, index) => index >= cursorIndex && isAvailable(face));
  if (nextIndex >= 0) cursorIndex = nextIndex;
  renderSelection();
  if (hadFocus) focusCursor({ preventScroll: targetFaces.length > 1 });
}

export function markFinished(targetFaces, isSaved) {
  for (const face of targetFaces) {
    pendingFaces.delete(face);
    if (isSaved) savedFaces.add(face);
  }
  renderSelection();
}

export const openCursorFace = () => tiles.has(getCursorFace()) && events.dispatchEvent(new Event("open"));

container.addEventListener("focusin", (event) => {
  cursorIndex = faces.indexOf(Number(event.target.dataset.id));
  renderSelection();
});

container.onclick = (event) => {
  if (!event.target.closest(".face")) return;
  event.target.closest(".face").focus({ preventScroll: true });
  const isFaceless = getCursorFace() < 0;
  if (!isFaceless) toggleSelection(event.shiftKey); // the second click of a double click reverts the first
  if (isFaceless || event.detail === 2) openCursorFace();
};

getElement("show-more").onclick = () => {
  cursorIndex = shownCount;
  showMoreFaces();
  focusCursor({ preventScroll: true });
};
