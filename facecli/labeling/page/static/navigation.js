// Loads lists, and holds `view`: the one that is on screen. Its title, faces and revision always change together.

import { enqueueTask, getTaskCount, requestJson } from "./api.js";
import { getElement, isDialogOpen } from "./dom.js";
import * as grid from "./grid.js";
import { clearLoadError, showLabelNotices, showLoadError } from "./messages.js";
import { getSectionTitle, isSameSection, showSections } from "./sidebar.js";

const POLL_INTERVAL_MS = 5000;
const BUSY_POLL_INTERVAL_MS = 1000; // while the server computes clusters or suggestions
const HINTS = {
  suggested: "Reject the faces that are somebody else, then confirm the rest. The least certain are marked ?.",
  cluster: "These faces look like one person. Type a name for those that you have seen, or select some first.",
  person: "Select the faces that are somebody else, and reject them or type the right name.",
  rest: "These faces are in no cluster, or their quality is too low. Select some and type a name.",
  ignored: "You will not be asked about these faces. Restore or name one to bring it back.",
  drawn: "The detector found no face in these boxes. They keep their names, but identify nobody else.",
  faceless: "The detector found no face in these photos. Open one to draw a box around a face.",
};

export let view = { section: null, revision: 0, faces: [], order: "quality" };
let latestState = { sections: [] }; // can be newer than `view`

const findSection = (sections, target) => sections.find((section) => isSameSection(section, target));

async function fetchState(section, order = view.order) {
  latestState = await requestJson(`state?${new URLSearchParams({ kind: section?.kind ?? "", key: section?.key ?? "", order })}`);
  return latestState;
}

function showState(state) {
  clearLoadError();
  showSections(state, view.section);
  showLabelNotices(state);
}

function showList(section, state, order = view.order) {
  const isNewList = !isSameSection(section, view.section) || order !== view.order;
  view = { section, revision: state.revision, faces: state.faces, order };
  if (isNewList) getElement("name").value = "";
  const title = section.kind === "suggested" ? `Is this ${section.key}?` : getSectionTitle(section);
  document.title = getElement("title").textContent = getElement("title").title = title;
  getElement("hint").textContent = HINTS[section.kind];
  getElement("outdated").hidden = true;
  showState(state);
  grid.showFaces(state, { isNewList, isByDate: section.kind === "person" && order === "date" });
}

/** Return the section to open when the open one is empty: the next of its kind, or else the first. */
function chooseNextSection(oldSections, sections) {
  const followingSections = oldSections.slice(oldSections.indexOf(findSection(oldSections, view.section)) + 1);
  const sameKind = sections.filter(({ kind }) => kind === view.section?.kind);
  return followingSections.find((section) => findSection(sameKind, section)) ?? sameKind[0] ?? sections[0];
}

/**
 * Load and show `section`; call it within a queued task. If it is empty and `canAdvance`, show `successor` if that
 * exists, or else the next list. A name that is being typed keeps its list open.
 */
export async function loadList(section, { order = view.order, canAdvance = false, successor = null } = {}) {
  try {
    const oldSections = latestState.sections;
    const state = await fetchState(section, order);
    const isAdvancing = () => !section || (canAdvance && !getElement("name").value && !isDialogOpen());
    if (!state.faces.length && isAdvancing()) {
      const nextSection = findSection(state.sections, successor) ?? chooseNextSection(oldSections, state.sections);
      const nextState = await fetchState(nextSection);
      if (isAdvancing()) return showList(nextSection, nextState);
    }
    showList(section, state, order);
  } catch (error) {
    getElement("order").value = view.order;
    showLoadError(`The list was not loaded: ${error.message}`);
  }
}

export const openList = (section) => enqueueTask(() => loadList(section)).then(() => getElement("name").value || grid.focusCursor());
export const reloadList = (options) => enqueueTask(() => loadList(view.section, options));

export function openAdjacentList(offset) {
  enqueueTask(async () => {
    const { sections } = latestState;
    const index = sections.indexOf(findSection(sections, view.section));
    await loadList(sections[index < 0 ? 0 : index + offset] ?? view.section);
    if (!getElement("name").value) grid.focusCursor();
  });
}

/** Update the sidebar and the notices. The open list stays as it is, so that nothing moves under the pointer. */
async function refreshState() {
  if (document.hidden || getTaskCount()) return;
  if (!view.section) return reloadList();
  const shownView = view;
  const result = await requestJson(`state?${new URLSearchParams({ kind: view.section.kind, key: view.section.key })}`).catch((error) => error);
  if (view !== shownView || getTaskCount()) return;
  if (result instanceof Error) return showLoadError(`The labels were not loaded: ${result.message}`);
  latestState = result;
  showState(result);
  getElement("outdated").hidden = !new Set(result.faces).symmetricDifference(new Set(view.faces)).size;
}

/** Open the first list, and then follow the changes of other tabs, other programs and the server's background work. */
export async function startPolling() {
  addEventListener("focus", refreshState);
  await reloadList();
  for (let idleTime = BUSY_POLL_INTERVAL_MS; ; idleTime += BUSY_POLL_INTERVAL_MS) {
    await new Promise((resolve) => setTimeout(resolve, BUSY_POLL_INTERVAL_MS));
    if (idleTime < POLL_INTERVAL_MS && !latestState.isClustering && !latestState.isSuggesting) continue;
    idleTime = 0;
    await refreshState();
  }
}
