// Tracks which tiles the user has had a chance to see. An action applies to no other tile without a question.

import { isDialogOpen } from "./dom.js";

const SETTLE_DELAY_MS = 500; // exceeds the interval of a double click or a doubled key press
const MIN_VISIBLE_FRACTION = 0.6;

/** A tile is seen once it has been in the viewport with its image or placeholder, outside a settling period. */
export class VisibilityTracker {
  #inViewport = new Set();
  #loaded = new WeakSet();
  #seen = new WeakSet();
  #settleTimer = null;
  #observer;
  #onChange;

  constructor(scroller, onChange) {
    this.#onChange = onChange;
    this.#observer = new IntersectionObserver((entries) => {
      for (const { target, intersectionRatio } of entries) {
        if (intersectionRatio >= MIN_VISIBLE_FRACTION) this.#inViewport.add(target);
        else this.#inViewport.delete(target);
      }
      this.#markSeenTiles();
    }, { root: scroller, threshold: MIN_VISIBLE_FRACTION });
    document.addEventListener("close", () => this.#markSeenTiles(), { capture: true });
  }

  isSeen = (tile) => this.#seen.has(tile);
  isInViewport = (tile) => this.#inViewport.has(tile);
  addTile = (tile) => this.#observer.observe(tile);

  removeTile(tile) {
    this.#observer.unobserve(tile);
    this.#inViewport.delete(tile);
  }

  markLoaded(tile) {
    this.#loaded.add(tile);
    this.#markSeenTiles();
  }

  /** Mark no tile as seen for `SETTLE_DELAY_MS`. Call it when tiles appear in the place of others. */
  startSettling() {
    clearTimeout(this.#settleTimer);
    this.#settleTimer = setTimeout(() => {
      this.#settleTimer = null;
      this.#markSeenTiles();
    }, SETTLE_DELAY_MS);
  }

  #markSeenTiles() {
    if (this.#settleTimer || isDialogOpen()) return;
    const newTiles = [...this.#inViewport].filter((tile) => this.#loaded.has(tile) && !this.#seen.has(tile));
    for (const tile of newTiles) this.#seen.add(tile);
    if (newTiles.length) this.#onChange();
  }
}
