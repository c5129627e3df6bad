// Draws a new box on a photo with a pointer or the arrow keys. A box is [minX, minY, maxX, maxY] in the photo's pixels.

import { clamp, createElement } from "./dom.js";

const MIN_DRAG_DISTANCE = 8; // CSS pixels; a shorter drag is a click
const KEY_STEP = 0.01; // of the photo's longer side
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** Place `element` at `box`, in a parent that shows a photo of `[width, height]`. */
export function positionBox(element, [minX, minY, maxX, maxY], [width, height]) {
  const toPercent = (fraction) => `${100 * fraction}%`;
  Object.assign(element.style, {
    left: toPercent((minX + 0.5) / width), // (0, 0) is the center of the top-left pixel
    top: toPercent((minY + 0.5) / height),
    width: toPercent((maxX - minX) / width),
    height: toPercent((maxY - minY) / height),
  });
}

export class BoxEditor {
  box = null;
  #element = createElement("div", { className: "box new", tabIndex: 0, role: "application", ariaLabel: "Box of the new face" });
  #canvas;
  #size = null;
  #dragStart = null;
  #isDragging = false;

  /** `onDraw` is called when a drag on `canvas` has made a box, or Enter is pressed on one. */
  constructor(canvas, onDraw) {
    this.#canvas = canvas;
    this.#element.setAttribute("aria-describedby", "box-help");
    this.#element.onkeydown = (event) => this.#handleKey(event, onDraw);
    canvas.onpointerdown = (event) => (this.#dragStart = this.#size && event.isPrimary && event.button === 0 ? event : null);
    canvas.onpointermove = (event) => this.#handleDrag(event);
    canvas.onpointerup = (event) => canvas.hasPointerCapture(event.pointerId) && this.box && this.#isDragging && onDraw();
    canvas.onlostpointercapture = (event) => event.target === canvas && (this.#isDragging = false);
    // Despite `touch-action`, Chromium treats a fast drag as a fling, and sends no click for the next tap. Two fingers still zoom.
    canvas.addEventListener("touchmove", (event) => event.touches.length === 1 && event.cancelable && event.preventDefault(), { passive: false });
  }

  /** Remove the box. `size` is that of the photo, or null while there is none. */
  reset(size = this.#size) {
    this.#size = size;
    this.box = null;
    this.#element.remove();
  }

  /** Show a box in the center, and give it the focus. */
  addCenteredBox() {
    const [width, height] = this.#size;
    const radius = Math.min(width, height) / 8;
    this.#setBox([width / 2 - radius, height / 2 - radius, width / 2 + radius, height / 2 + radius]);
    this.#element.focus();
  }

  #setBox(box) {
    this.box = box.map((value, index) => clamp(value, 0, this.#size[index % 2] - 1));
    positionBox(this.#element, this.box, this.#size);
    if (!this.#element.isConnected) this.#canvas.append(this.#element);
  }

  #handleDrag(event) {
    const start = this.#dragStart;
    if (!event.buttons) this.#dragStart = null;
    if (!this.#dragStart || !this.#size || !event.isPrimary) return;
    if (!this.#isDragging && Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) < MIN_DRAG_DISTANCE) return;
    this.#isDragging = true;
    this.#canvas.setPointerCapture(event.pointerId);
    const { left, top, width } = this.#canvas.getBoundingClientRect();
    const scale = this.#size[0] / width;
    const xs = [start, event].map(({ clientX }) => (clientX - left) * scale - 0.5);
    const ys = [start, event].map(({ clientY }) => (clientY - top) * scale - 0.5);
    this.#setBox([Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)]);
  }

  #handleKey(event, onDraw) {
    const direction = ARROW_DIRECTIONS[event.key];
    if (!direction && event.key !== "Enter") return;
    event.preventDefault();
    if (!direction) return onDraw();
    const step = KEY_STEP * Math.max(...this.#size);
    const box = this.box.map((value, index) => value + (event.shiftKey && index < 2 ? 0 : direction[index % 2] * step));
    if (Math.min(box[2] - box[0], box[3] - box[1]) >= step) this.#setBox(box);
  }
}
