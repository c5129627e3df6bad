// The footer: the result of the last action, errors, and notices about the labels file and the photos.

import { formatCount, getElement, setText } from "./dom.js";

const dismissedTexts = new Map(); // by notice ID
let saveError = null;
let loadError = "";

export function showStatus(message) {
  getElement("status").textContent = message;
}

function showNotice(id, text) {
  setText(getElement(id).querySelector("p"), text);
  getElement(id).hidden = !text || dismissedTexts.get(id) === text;
}

const renderError = () => showNotice("error", saveError?.message ?? loadError);

export function showSaveError(message) {
  saveError = { message, time: performance.now() };
  dismissedTexts.delete("error");
  renderError();
}

/** Remove a save error that was shown before `actionTime`. An action that was already queued does not supersede it. */
export function clearSaveError(actionTime) {
  if (saveError?.time < actionTime) saveError = null;
  renderError();
}

export function showLoadError(message) {
  loadError = message;
  renderError();
}

/** After a successful load, remove a load error, and the save error that had the same cause. */
export function clearLoadError() {
  if (loadError && saveError) {
    showStatus("The problem is resolved. Check whether your last action needs repeating.");
    saveError = null;
  }
  loadError = "";
  dismissedTexts.delete("error");
  renderError();
}

export function showLabelNotices({ warnings, lostFaceCount }) {
  showNotice("warnings", warnings.join(" "));
  const cause = "An editor may have saved an older version. If you removed them on purpose, discard them.";
  showNotice("lost", lostFaceCount ? `Your decisions about ${formatCount(lostFaceCount)} are gone from the labels file. ${cause}` : "");
}

/** Report that `count` tiles have no image, with the `cause` of one. A `count` of 0 removes the notice. */
export function showUnreadableNotice(count, cause) {
  const advice = "Put the photos back, or run embed again and restart label-faces: labels follow a moved photo.";
  showNotice("unreadable", count ? `${formatCount(count, "image")} cannot be shown (${cause}). ${advice}` : "");
}

for (const id of ["error", "warnings", "unreadable"]) {
  getElement(id).querySelector("button").onclick = () => {
    dismissedTexts.set(id, getElement(id).querySelector("p").textContent);
    getElement(id).hidden = true;
    if (id === "error") saveError = null;
  };
}
