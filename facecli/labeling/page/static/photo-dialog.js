// The dialog that shows one photo or video frame, in which every face can be named and a missing one drawn.

import * as actions from "./actions.js";
import { requestJson } from "./api.js";
import { BoxEditor, positionBox } from "./box-editor.js";
import { createElement, createThumbnail, formatCaptureTime, formatVideoTime, getElement, updateChildren } from "./dom.js";

const dialog = getElement("photo");
const canvas = getElement("canvas");
const newFaceForm = getElement("new-face");
const boxEditor = new BoxEditor(canvas, () => {
  newFaceForm.hidden = false;
  newFaceForm.querySelector("input").focus();
});
let session = null; // of the open dialog: { tileId, photo, controls }, with each face's controls by its ID

export async function openPhotoDialog(tileId) {
  const current = (session = { tileId, photo: null, controls: new Map() });
  const image = createElement("img", { src: `photos/${tileId}.jpg`, alt: "The photo, with a numbered box around each face" });
  canvas.replaceChildren();
  getElement("photo-faces").replaceChildren();
  getElement("photo-path").textContent = "Loading…";
  getElement("add-face").disabled = true;
  cancelNewFace(null);
  dialog.append(getElement("messages")); // the rest of the page is inert
  dialog.showModal();
  try {
    const photo = await requestJson(`photos/${tileId}`);
    await image.decode();
    if (session !== current) return;
    const frameTime = photo.time === null ? "" : ` at ${formatVideoTime(photo.time)}`;
    getElement("photo-path").textContent = [photo.path + frameTime, formatCaptureTime(photo.captureTime)].filter(Boolean).join(" · ");
    getElement("add-face").disabled = false;
    canvas.style.setProperty("--aspect-ratio", photo.size[0] / photo.size[1]);
    canvas.replaceChildren(image);
    boxEditor.reset(photo.size);
    renderFaces(photo);
    highlightFace(tileId);
  } catch (error) {
    if (session === current) getElement("photo-path").textContent = `The photo cannot be shown: ${error.message}`;
  }
}

async function reloadFaces() {
  const current = session;
  if (!current?.photo) return;
  const photo = await requestJson(`photos/${current.tileId}`).catch(() => null); // the list's load reports a failure
  if (session === current && photo?.revision >= current.photo.revision) renderFaces(photo);
}

function renderFaces(photo) {
  session.photo = photo;
  const oldControls = session.controls;
  session.controls = new Map(photo.faces.map(({ id }) => [id, oldControls.get(id) ?? createFaceControls(id)]));
  for (const [id, { box }] of oldControls) if (!session.controls.has(id)) box.remove();
  photo.faces.forEach((face, index) => renderFace(face, index + 1));
  const forms = [...session.controls.values()].map(({ form }) => form);
  updateChildren(getElement("photo-faces"), forms.length ? forms : [createElement("p", {}, "No face was found. Drag around one to add it.")]);
  if (!dialog.contains(document.activeElement)) getElement("close-photo").focus();
}

function createFaceControls(id) {
  const input = createElement("input", { autocomplete: "off", maxLength: 200 });
  input.setAttribute("list", "identities");
  const saveButton = createElement("button");
  const otherButton = createElement("button", { type: "button" });
  const form = createElement("form", {}, createThumbnail(id), input, saveButton, otherButton);
  const box = createElement("div", { className: "box", onclick: () => input.focus() }, createElement("span"));
  form.addEventListener("focusin", () => highlightFace(id));
  canvas.append(box);
  return { form, input, saveButton, otherButton, box, isSaving: false };
}

function renderFace(face, number) {
  const controls = session.controls.get(face.id);
  const { form, input, saveButton, otherButton, box } = controls;
  const { revision, size } = session.photo;
  const hint = face.isIgnored ? "Ignored" : face.suggestion && `${face.suggestion}?`;
  positionBox(box, face.box, size);
  box.classList.toggle("ignored", face.isIgnored);
  box.firstChild.textContent = `${number} ${face.name || hint}`;
  if (input.value === input.defaultValue || face.name !== input.defaultValue) input.value = input.defaultValue = face.name;
  form.ariaLabel = `Face ${number}`;
  Object.assign(input, { ariaLabel: `Name of face ${number}`, placeholder: hint || `Face ${number}`, required: !face.suggestion });
  const isConfirmation = () => Boolean(face.suggestion) && !input.value;
  input.oninput = () => (saveButton.textContent = isConfirmation() ? "Confirm" : "Save");
  input.oninput();
  const saveFaceAction = async (request) => {
    if (controls.isSaving) return; // a doubled Enter
    controls.isSaving = true;
    await actions.saveAction({ ...request, faces: [face.id], revision });
    controls.isSaving = false;
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (isConfirmation()) saveFaceAction({ action: "confirm", identity: face.suggestion });
    else if (input.value !== face.name) saveFaceAction({ action: "name", name: input.value });
  };
  const [action, label] = face.isDrawn ? ["removeBox", "Remove"] : face.isIgnored ? ["restore", "Restore"] : ["ignore", "Ignore"];
  otherButton.textContent = label;
  otherButton.onclick = () => saveFaceAction({ action });
}

function highlightFace(activeId) {
  for (const [id, { form, box }] of session.controls) {
    form.classList.toggle("active", id === activeId);
    box.classList.toggle("active", id === activeId);
  }
}

function cancelNewFace(size) {
  boxEditor.reset(size);
  newFaceForm.reset();
  newFaceForm.hidden = true;
}

newFaceForm.onsubmit = async (event) => {
  event.preventDefault();
  const current = session;
  if (current.isAddingFace) return;
  current.isAddingFace = true;
  const name = newFaceForm.querySelector("input").value;
  const response = await actions.saveAction({ action: "draw", photo: current.tileId, box: boxEditor.box, name });
  current.isAddingFace = false;
  if (!response || session !== current) return;
  cancelNewFace();
  getElement("add-face").focus();
};

newFaceForm.querySelector("[type=button]").onclick = () => {
  cancelNewFace();
  getElement("add-face").focus();
};

getElement("add-face").onclick = () => {
  newFaceForm.hidden = false;
  boxEditor.addCenteredBox();
};

getElement("close-photo").onclick = () => dialog.close();

dialog.onclose = () => {
  if (dialog.open) return; // it was opened again before this event
  session = null;
  document.querySelector("main").append(getElement("messages"));
};

actions.events.addEventListener("change", reloadFaces);
