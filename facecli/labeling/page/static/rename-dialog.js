// The dialog that renames the open person, or merges them with one of the most similar people.

import { renameIdentity } from "./actions.js";
import { requestJson } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { view } from "./navigation.js";
import { renderSectionButton } from "./sidebar.js";

const dialog = getElement("rename");
const nameField = dialog.querySelector("input");

export async function openRenameDialog() {
  const { section, revision } = view;
  if (section?.kind !== "person") return;
  const submitName = (name) => {
    dialog.close();
    renameIdentity(section.key, name, revision);
  };
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    submitName(nameField.value);
  };
  const candidateList = createElement("div", {}, "Loading…");
  getElement("rename-title").textContent = `Rename ${section.key}`;
  getElement("candidates").replaceChildren(candidateList);
  nameField.value = section.key;
  dialog.showModal();
  nameField.select();
  try {
    const candidates = await requestJson(`merge-candidates?${new URLSearchParams({ identity: section.key })}`);
    const buttons = candidates.map((other) => renderSectionButton(createElement("button", { onclick: () => submitName(other.key) }), other));
    candidateList.replaceChildren(...(buttons.length ? buttons : ["There is nobody to compare with."]));
  } catch (error) {
    candidateList.replaceChildren(`The candidates were not loaded: ${error.message}`);
  }
}

getElement("cancel-rename").onclick = () => dialog.close();
