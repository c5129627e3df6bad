// The commands on the open list. Each takes its faces and identity from what is on screen when it begins.

import { renameIdentity, saveAction } from "./actions.js";
import { askQuestion, formatCount, getElement, setText } from "./dom.js";
import * as grid from "./grid.js";
import { showStatus } from "./messages.js";
import { view } from "./navigation.js";

// Each command's button, the kinds of list that have it, and those in which it applies to all seen faces by default.
const COMMANDS = {
  name: { id: "submit-name", verb: "Name", kinds: ["suggested", "cluster", "person", "rest", "ignored", "drawn"], bulkKind: "cluster" },
  confirm: { id: "confirm", verb: "Confirm", kinds: ["suggested"], bulkKind: "suggested" },
  reject: { id: "reject", verb: "Reject", kinds: ["suggested", "person"] },
  ignore: { id: "ignore", verb: "Ignore", kinds: ["suggested", "cluster", "person", "rest"] },
  restore: { id: "restore", verb: "Restore", kinds: ["ignored"] },
};

const nameField = getElement("name");
const isBulk = (command) => !grid.getSelection().length && command.bulkKind === view.section.kind;
const isWholePersonSelected = () => view.section.kind === "person" && grid.getSelection().length === Math.max(1, grid.getFaceCount());

function getTargetFaces(command) {
  if (isBulk(command)) return grid.getSeenFaces();
  return grid.getSelection().length ? grid.getSelection() : grid.getCursorFaces();
}

export function renderToolbar() {
  const kind = view.section?.kind;
  getElement("toolbar").hidden = !COMMANDS.name.kinds.includes(kind);
  getElement("order").hidden = getElement("open-rename").hidden = kind !== "person";
  if (!kind) return;
  for (const command of Object.values(COMMANDS)) {
    const count = getTargetFaces(command).length;
    const total = isBulk(command) && count < grid.getFaceCount() ? ` of ${grid.getFaceCount().toLocaleString("en")}` : "";
    const isRename = command === COMMANDS.name && isWholePersonSelected();
    const button = Object.assign(getElement(command.id), { hidden: !command.kinds.includes(kind), ariaDisabled: !count });
    setText(button, isRename ? "Rename" : count ? `${command.verb} ${count.toLocaleString("en")}${total}` : command.verb);
  }
  setText(getElement("select-all"), grid.getSelection().length ? "Select none" : "Select all");
}

/** Run the command `action`, a key of `COMMANDS`, if the open list has it. */
export async function runCommand(action) {
  const command = COMMANDS[action];
  const { section, revision } = view;
  if (!command.kinds.includes(section?.kind) || !getElement("toolbar").checkVisibility()) return; // the sidebar can cover it
  const name = action === "name" ? nameField.value : undefined;
  const faces = getTargetFaces(command);
  const isRename = action === "name" && isWholePersonSelected();
  const unseenCount = isRename ? 0 : faces.filter((face) => !grid.isSeen(face)).length;
  if (!grid.getSelection().length && !isBulk(command) && grid.getFaceCount() && !grid.isCursorInViewport()) {
    grid.focusCursor();
    return showStatus(`Nothing was changed: the outlined face was out of view. ${command.verb} it now, or select others.`);
  }
  if (!faces.length) return showStatus(`Nothing was changed: there is no face to ${action} that you have had time to see`);
  const question = `${unseenCount.toLocaleString("en")} of the selected faces ${unseenCount === 1 ? "has" : "have"} not been on screen.`;
  if (unseenCount && !(await askQuestion(question, `${command.verb} ${formatCount(faces.length)}`))) return;
  if (name !== undefined) {
    nameField.value = "";
    grid.focusCursor({ preventScroll: true });
  }
  if (isRename) return renameIdentity(section.key, name, revision);
  const identity = action === "confirm" || action === "reject" ? section.key : undefined;
  const wasBulk = isBulk(command);
  const response = await saveAction({ action, faces, identity, name, revision });
  if (view.section !== section) return;
  if (response && wasBulk) getElement("scroller").scrollTop = 0;
  if (!response && name && !nameField.value) nameField.value = name;
}

for (const [action, { id }] of Object.entries(COMMANDS)) {
  if (action !== "name") getElement(id).onclick = () => runCommand(action);
}

getElement("name-form").onsubmit = (event) => {
  event.preventDefault();
  runCommand("name");
};

getElement("select-all").onclick = () => grid.setAllSelected(!grid.getSelection().length);
