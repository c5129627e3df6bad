// The entry point of the labeling page, which connects its modules. The server stores the labels.

import { saveAction, undoAction } from "./actions.js";
import { getTaskCount } from "./api.js";
import { getElement } from "./dom.js";
import * as grid from "./grid.js";
import { handleKeyDown } from "./keyboard.js";
import { openList, reloadList, startPolling } from "./navigation.js";
import { openPhotoDialog } from "./photo-dialog.js";
import { openRenameDialog } from "./rename-dialog.js";
import * as sidebar from "./sidebar.js";
import { renderToolbar } from "./toolbar.js";

grid.events.addEventListener("selectionchange", renderToolbar);
grid.events.addEventListener("open", () => openPhotoDialog(grid.getCursorFace()));
sidebar.events.addEventListener("select", (event) => openList(event.detail));
document.addEventListener("keydown", handleKeyDown);

// The second click of a double click would apply to whatever the first one brought under the pointer.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

addEventListener("beforeunload", (event) => getTaskCount() > 1 && event.preventDefault()); // queued actions would be lost

getElement("order").onchange = (event) => reloadList({ order: event.target.value });
getElement("open-rename").onclick = openRenameDialog;
getElement("view-photo").onclick = grid.openCursorFace;
getElement("undo").onclick = undoAction;
getElement("reload-list").onclick = () => reloadList();
getElement("next-list").onclick = () => reloadList({ canAdvance: true });
getElement("restore-lost").onclick = () => saveAction({ action: "restoreLost" });
getElement("discard-lost").onclick = () => saveAction({ action: "discardLost" });
getElement("open-shortcuts").onclick = () => getElement("shortcuts").showModal();

startPolling();
