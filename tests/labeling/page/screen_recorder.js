// Records what is on screen at each input event, by geometry alone, and each request that changes labels.

const firstSeenTimes = new WeakMap(); // by tile
window.recording = { inputs: [], requests: [] };

function sampleScreen() {
  const scroller = document.getElementById("scroller")?.getBoundingClientRect();
  if (document.querySelector("dialog[open]")) return;
  for (const tile of document.querySelectorAll(".face")) {
    const { top, bottom } = tile.getBoundingClientRect();
    const isLoaded = tile.querySelector("img")?.complete ?? true;
    if (isLoaded && top < scroller.bottom && bottom > scroller.top && !firstSeenTimes.has(tile)) firstSeenTimes.set(tile, performance.now());
  }
}

function recordInput(event) {
  sampleScreen();
  const tiles = [...document.querySelectorAll(".face")].filter((tile) => firstSeenTimes.has(tile));
  recording.inputs.push({
    time: performance.now(),
    isRepeat: event.repeat || event.detail > 1,
    title: document.querySelector("h1").textContent,
    typedName: document.getElementById("name").value,
    question: document.querySelector("#question[open]")?.textContent ?? "",
    faces: tiles.map((tile) => Number(tile.dataset.id)),
  });
}

addEventListener("click", recordInput, true);
addEventListener("keydown", (event) => ["Enter", "Delete"].includes(event.key) && recordInput(event), true);
addEventListener("scroll", sampleScreen, true);
document.addEventListener("load", sampleScreen, true);
setInterval(sampleScreen, 100);

const originalFetch = fetch;
window.fetch = (url, options) => {
  if (options?.body) recording.requests.push({ time: performance.now(), ...JSON.parse(options.body) });
  return originalFetch(url, options);
};
