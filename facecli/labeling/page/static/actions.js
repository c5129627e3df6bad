// Saves actions in the order in which they began, and undoes those of this tab.

import { enqueueTask, getTaskCount, requestJson } from "./api.js";
import { askQuestion, getElement } from "./dom.js";
import * as grid from "./grid.js";
import { clearSaveError, showSaveError, showStatus } from "./messages.js";
import { loadList, view } from "./navigation.js";

const STORAGE_KEY = `undo:${location.pathname}`;

export const events = new EventTarget(); // dispatches "change" after each attempt to save
// This tab's actions, including queued ones: { section, editId, message }. `editId` is set once it is saved.
let undoStack = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]");

function storeUndoStack() {
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(undoStack.filter((edit) => edit.editId)));
  getElement("undo").hidden = !undoStack.length;
}

/** POST `request`, and return the response. On failure, show the error, pass it to `onError`, and return null. */
async function postChange(request, startTime, onError) {
  try {
    const response = await requestJson("change", request);
    clearSaveError(startTime);
    return response;
  } catch (error) {
    showStatus("");
    showSaveError(`${error.isRefusal ? "Not" : "Possibly not"} ${request.action === "undo" ? "undone" : "saved"}: ${error.message}`);
    onError?.(error);
    return null;
  }
}

/** Load `section` with `options`, unless a queued task will load a list anyway. */
async function finishChange(section, options) {
  storeUndoStack();
  events.dispatchEvent(new Event("change"));
  if (getTaskCount() === 1) await loadList(section, options);
}

/**
 * Queue `request`, which is complete: nothing that happens later changes its faces, identity or revision.
 * Resolve to the server's response, or to null if it was not saved.
 */
export function saveAction(request) {
  const startTime = performance.now();
  const faces = request.faces ?? [];
  const edit = { section: view.section };
  undoStack.push(edit);
  grid.markPending(faces);
  showStatus("Saving…");
  return enqueueTask(async () => {
    const response = await postChange(request, startTime);
    grid.markFinished(faces, Boolean(response));
    if (response) showStatus(response.message ?? "");
    if (response?.editId) Object.assign(edit, { editId: response.editId, message: response.message });
    else undoStack = undoStack.filter((other) => other !== edit);
    const successor = { kind: view.section.kind === "person" ? "person" : "suggested", key: response?.name };
    await finishChange(view.section, { canAdvance: Boolean(response?.editId), successor });
    return response;
  });
}

/** Rename `identity`, as shown at `revision`, to `name`. If that is another identity, ask before merging them. */
export async function renameIdentity(identity, name, revision) {
  const request = { action: "rename", identity, name, revision };
  const response = await saveAction(request);
  const target = response?.mergeTarget;
  if (!target || !(await askQuestion(`Merge ${identity} into ${target}? They become one person, named ${target}.`, "Merge"))) return;
  saveAction({ ...request, name: target, revision: response.revision, isMerge: true });
}

/** Undo this tab's last action, also if it is still queued, and return to the list in which it was made. */
export function undoAction() {
  const startTime = performance.now();
  const edit = undoStack.pop();
  const stackIndex = undoStack.length;
  if (!edit) return showStatus("There is nothing to undo in this tab");
  enqueueTask(async () => {
    if (!edit.editId) {
      showStatus("Nothing was undone, because the last action was not saved");
      return finishChange(view.section);
    }
    const keepForRetry = (error) => error.isStale || undoStack.splice(stackIndex, 0, edit);
    const response = await postChange({ action: "undo", editId: edit.editId }, startTime, keepForRetry);
    if (response) showStatus(`Undone: ${edit.message}`);
    await finishChange(response ? edit.section : view.section);
  });
}

storeUndoStack();
