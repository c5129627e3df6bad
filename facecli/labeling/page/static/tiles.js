// The tile of one face: its thumbnail, caption and accessible name, or a placeholder if its photo cannot be read.

import { requestJson } from "./api.js";
import { createElement, createThumbnail, formatCaptureTime, formatVideoTime } from "./dom.js";
import { showUnreadableNotice } from "./messages.js";

const detailsById = new Map();
let unreadableCause = null; // a promise of the server's message about one unreadable tile

/** Return the tile of `id`. `onLoad` is called with it when it shows its image or a placeholder. */
export function createTile(id, onLoad) {
  const image = createThumbnail(id);
  const tile = createElement("div", { className: "face", role: "option" }, image);
  tile.dataset.id = id;
  image.onload = () => onLoad(tile);
  image.onerror = () => {
    image.replaceWith(createElement("span", { className: "placeholder" }, "Photo unavailable"));
    describeTile(tile);
    onLoad(tile);
    reportUnreadableTiles();
  };
  return tile;
}

/** Update the notice about the tiles that have a placeholder. */
export async function reportUnreadableTiles() {
  const findPlaceholders = () => document.querySelectorAll(".face .placeholder");
  const id = findPlaceholders()[0]?.parentElement.dataset.id;
  if (id) unreadableCause ??= requestJson(`photos/${id}`).then(() => "a request failed", (error) => error.message);
  else unreadableCause = null;
  const cause = await unreadableCause;
  if (cause || !findPlaceholders().length) showUnreadableNotice(findPlaceholders().length, cause);
}

/** Give `tiles` their captions and accessible names. If the request fails, the next call repeats it. */
export async function describeTiles(tiles) {
  tiles.forEach(describeTile);
  const missingIds = tiles.map((tile) => Number(tile.dataset.id)).filter((id) => !detailsById.has(id));
  if (!missingIds.length) return;
  const query = new URLSearchParams(missingIds.map((id) => ["id", id]));
  for (const details of await requestJson(`tiles?${query}`).catch(() => [])) detailsById.set(details.id, details);
  tiles.forEach(describeTile);
}

function describeTile(tile) {
  const { fileName = "Face", time = null, captureTime = "" } = detailsById.get(Number(tile.dataset.id)) ?? {};
  const videoTime = time === null ? "" : formatVideoTime(time);
  tile.title = tile.ariaLabel = [
    videoTime ? `${fileName} at ${videoTime}` : fileName,
    formatCaptureTime(captureTime),
    tile.classList.contains("low-confidence") && "low confidence",
    tile.querySelector(".placeholder") && "photo unavailable",
  ].filter(Boolean).join(", ");
  const caption = [tile.closest(".by-date") && captureTime.slice(0, 10), videoTime && `▶ ${videoTime}`].filter(Boolean).join(" ");
  tile.querySelector(".caption")?.remove();
  if (caption) tile.append(createElement("span", { className: "caption" }, caption));
}
