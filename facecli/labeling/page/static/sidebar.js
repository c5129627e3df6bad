// The sidebar: the sections by category, and the search for people. On a narrow screen it replaces the main view.

import { createElement, createThumbnail, formatCount, getElement, updateChildren } from "./dom.js";

const PAGE_SIZE = 100; // sections per heading
const HEADINGS = { suggested: "To confirm", cluster: "Unnamed clusters", person: "People" };
const FIXED_TITLES = { rest: "Unclustered faces", ignored: "Ignored", drawn: "Drawn boxes", faceless: "Photos without a face" };

export const events = new EventTarget(); // dispatches "select", whose `detail` is a section
const container = getElement("sections");
const searchField = getElement("search");
const shownCounts = new Map(); // by heading
let elementCache = new Map(); // of the last render, so that thumbnails and the focus are kept
let currentState = { sections: [] };
let activeSection = null;

export const isSameSection = (first, second) => first?.kind === second?.kind && first?.key === second?.key;
export const getSectionTitle = ({ kind, key }) => (kind === "cluster" ? `Cluster ${Number(key) + 1}` : (FIXED_TITLES[kind] ?? key));
const hasIdentity = ({ kind }) => kind === "person" || kind === "suggested";
const toSearchKey = (text) => text.normalize("NFKD").replace(/\p{Mark}/gu, "").toLowerCase();

/** Show the cover, title and count of `section` in `button`, and return that. */
export function renderSectionButton(button, section) {
  const cover = button.dataset.cover === String(section.cover) ? button.firstChild : createThumbnail(section.cover);
  const title = getSectionTitle(section);
  const count = formatCount(section.count, section.kind === "faceless" ? "photo" : "face");
  const ariaLabel = `${title}, ${count}${section.kind === "suggested" ? " to confirm" : ""}`;
  if (button.ariaLabel === ariaLabel && cover === button.firstChild) return button;
  cover.onerror = () => (cover.style.opacity = 0);
  button.dataset.cover = section.cover;
  button.replaceChildren(cover, createElement("span", {}, title), createElement("small", {}, section.count.toLocaleString("en")));
  return Object.assign(button, { className: "section", ariaLabel });
}

export function showSections(state, section) {
  const hasMoved = !isSameSection(section, activeSection);
  currentState = state;
  activeSection = section;
  renderSections();
  if (hasMoved) container.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  const datalist = getElement("identities");
  const names = state.sections.filter(({ kind }) => kind === "person").map(({ key }) => key);
  const options = new Map([...datalist.options].map((option) => [option.value, option]));
  updateChildren(datalist, names.map((value) => options.get(value) ?? createElement("option", { value })));
}

function renderSections() {
  const elements = new Map();
  const addElement = (key, tag, ...children) => elements.set(key, elementCache.get(key) ?? createElement(tag, {}, ...children)).get(key);
  const words = toSearchKey(searchField.value).split(/\s+/).filter(Boolean);
  const isMatch = (section) => words.every((word) => hasIdentity(section) && toSearchKey(section.key).includes(word));
  for (const [heading, sections] of Map.groupBy(currentState.sections.filter(isMatch), ({ kind }) => HEADINGS[kind] ?? "Other")) {
    const shownCount = shownCounts.get(heading) ?? PAGE_SIZE;
    addElement(heading, "h2", heading);
    for (const section of sections.filter((section, index) => index < shownCount || isSameSection(section, activeSection))) {
      const button = renderSectionButton(addElement(`${section.kind}/${section.key}`, "button"), section);
      button.ariaCurrent = isSameSection(section, activeSection);
      button.onclick = () => selectSection(section);
    }
    if (sections.length <= shownCount) continue;
    Object.assign(addElement(`${heading}/more`, "button"), {
      className: "section",
      textContent: `${(sections.length - shownCount).toLocaleString("en")} more…`,
      onclick() {
        shownCounts.set(heading, shownCount + PAGE_SIZE);
        renderSections();
      },
    });
  }
  if (words.length && !elements.size) addElement("no match", "p", "Nobody has that name.");
  if (currentState.isClustering) addElement("clustering", "p", "Finding clusters…");
  if (currentState.isSuggesting) addElement("suggesting", "p", "Updating suggestions…");
  elementCache = elements;
  updateChildren(container, [...elements.values()]);
  // The buttons are one tab stop, and the arrow keys move between them.
  const tabStop = container.querySelector("[aria-current=true]") ?? container.querySelector("button");
  for (const button of container.querySelectorAll("button")) button.tabIndex = button === tabStop ? 0 : -1;
}

function selectSection(section) {
  setSidebarOpen(false);
  events.dispatchEvent(new CustomEvent("select", { detail: section }));
}

function setSidebarOpen(isOpen) {
  document.body.classList.toggle("sidebar-open", isOpen);
  getElement("open-sidebar").ariaExpanded = isOpen;
}

export function focusSearch() {
  setSidebarOpen(true);
  searchField.focus();
  searchField.select();
}

searchField.oninput = renderSections;

getElement("sidebar").onkeydown = (event) => {
  const controls = [searchField, ...container.querySelectorAll("button")];
  const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (offset && !event.altKey) controls[controls.indexOf(event.target) + offset]?.focus();
  else if (event.key === "Enter" && event.target === searchField) controls[1]?.click();
  else return;
  event.preventDefault();
};

getElement("open-sidebar").onclick = () => {
  setSidebarOpen(true);
  getElement("close-sidebar").focus();
};

getElement("close-sidebar").onclick = () => {
  setSidebarOpen(false);
  getElement("open-sidebar").focus();
};
