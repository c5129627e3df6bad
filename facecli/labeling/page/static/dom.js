// DOM and text helpers. Users' text is inserted as text nodes and property values, never as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const createThumbnail = (tileId) => createElement("img", { loading: "lazy", alt: "", src: `faces/${tileId}.jpg` });

/** Set the text of `element` only if it differs, so that a screen reader does not announce it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Make `children` the children of `parent`, and keep the focus if its element is among them. */
export function updateChildren(parent, children) {
  if (children.length === parent.children.length && children.every((child, index) => child === parent.children[index])) return;
  const focusedElement = document.activeElement;
  parent.replaceChildren(...children);
  if (parent.contains(focusedElement)) focusedElement.focus({ preventScroll: true });
}

export const isDialogOpen = () => Boolean(document.querySelector("dialog[open]"));
export const clamp = (value, min, max) => Math.max(min, Math.min(value, max));
export const formatCount = (count, noun = "face") => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatCaptureTime = (isoTime) => isoTime.slice(0, 16).replace("T", " ");

/** Format `seconds` as m:ss, or as h:mm:ss from one hour. */
export function formatVideoTime(seconds) {
  const pad = (value) => String(Math.floor(value) % 60).padStart(2, "0");
  const prefix = seconds < 3600 ? Math.floor(seconds / 60) : `${Math.floor(seconds / 3600)}:${pad(seconds / 60)}`;
  return `${prefix}:${pad(seconds)}`;
}

/** Show `question` in a modal dialog, and resolve to whether the user chose `acceptLabel`. Cancel has the focus. */
export function askQuestion(question, acceptLabel) {
  const dialog = getElement("question");
  if (dialog.open) return Promise.resolve(false);
  getElement("question-text").textContent = question;
  getElement("accept").textContent = acceptLabel;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "accept"), { once: true }));
}
