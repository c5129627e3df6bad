// Keyboard shortcuts. None is a printable character: typing always goes to the name field, so a name runs no command.

import { undoAction } from "./actions.js";
import { getElement, isDialogOpen } from "./dom.js";
import * as grid from "./grid.js";
import { showStatus } from "./messages.js";
import { openAdjacentList } from "./navigation.js";
import { openRenameDialog } from "./rename-dialog.js";
import { focusSearch } from "./sidebar.js";
import { runCommand } from "./toolbar.js";

const GRID_BINDINGS = {
  ArrowLeft: () => grid.moveCursor(-1),
  ArrowRight: () => grid.moveCursor(1),
  ArrowUp: () => grid.moveCursor(-grid.getColumnCount()),
  ArrowDown: () => grid.moveCursor(grid.getColumnCount()),
  Home: () => grid.moveCursorToEdge(false),
  End: () => grid.moveCursorToEdge(true),
  " ": () => grid.toggleSelection(false),
  "Shift+ ": () => grid.toggleSelection(true),
  Enter: grid.openCursorFace,
};
// These apply unless a text field with content has the focus.
const COMMAND_BINDINGS = {
  "Ctrl+Enter": () => runCommand("confirm"),
  "Ctrl+z": undoAction,
};
// These apply unless a text field has the focus.
const LIST_BINDINGS = {
  Delete: () => runCommand("reject"),
  "Shift+Delete": () => runCommand("ignore"),
  "Ctrl+a": () => grid.setAllSelected(true),
  Escape: () => grid.setAllSelected(false),
};
const GLOBAL_BINDINGS = {
  "Alt+ArrowDown": () => openAdjacentList(1),
  "Alt+ArrowUp": () => openAdjacentList(-1),
  "Ctrl+k": focusSearch,
  F2: openRenameDialog,
};
const NAME_FIELD_BINDINGS = {
  "Ctrl+Enter": () => showStatus("Nothing was changed: press Enter to save the typed name, or Esc to clear it"),
  Escape() {
    getElement("name").value = "";
    grid.focusCursor();
  },
};

function getKeyCombination({ key, ctrlKey, metaKey, altKey, shiftKey }) {
  const modifiers = [(ctrlKey || metaKey) && "Ctrl", altKey && "Alt", shiftKey && "Shift"].filter(Boolean);
  return [...modifiers, key.length === 1 ? key.toLowerCase() : key].join("+");
}

function isTyping(event) {
  const isCharacter = ([...event.key].length === 1 && event.key !== " ") || ["Dead", "Process"].includes(event.key);
  return isCharacter && (!(event.ctrlKey || event.metaKey) || event.getModifierState("AltGraph"));
}

/** Focus the field that typing is meant for, so that a space in the name presses no button. */
function focusNameField() {
  const dialog = document.querySelector("dialog[open]");
  if (!dialog) return getElement("name").focus();
  const field = dialog.querySelector("#new-face:not([hidden]) input, .active input, #rename input");
  field?.focus();
  field?.select();
}

function findBinding(event) {
  const { target } = event;
  const isInField = target.matches("input");
  const combination = getKeyCombination(event);
  const canRunCommand = !(isInField && target.value);
  if (isDialogOpen()) return target.closest("#photo") && canRunCommand && combination === "Ctrl+z" && undoAction;
  return (
    GLOBAL_BINDINGS[combination] ||
    (canRunCommand && COMMAND_BINDINGS[combination]) ||
    (target.id === "name" && NAME_FIELD_BINDINGS[combination]) ||
    (!isInField && LIST_BINDINGS[combination]) ||
    (target.matches(".face, body") && GRID_BINDINGS[combination])
  );
}

export function handleKeyDown(event) {
  if (!event.key || event.isComposing) return; // autofill and datalist choices send events without a key
  if (event.repeat && event.key === "Enter") return event.preventDefault(); // it would press whichever button has the focus
  if (isTyping(event) && !event.target.matches("input")) return focusNameField();
  const binding = findBinding(event);
  if (!binding) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) binding();
}
