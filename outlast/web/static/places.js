// Where the reader was on each page of the tab's history, so that Back returns there.
// A page is drawn anew and loads in parts, so a place is an element with `data-place`, and not a number of pixels.

import { newId } from "./api.js";

const SETTLE_MS = 1000;
const places = new Map();

history.scrollRestoration = "manual";

function current(main) {
  const first = [...main.querySelectorAll("[data-place]")].find((each) => each.getBoundingClientRect().bottom > 0);
  return first && { name: first.dataset.place, top: first.getBoundingClientRect().top };
}

/** Waits for the element, and then holds it in its place for a moment while the parts around it load. */
function returnTo({ name, top }, main, signal) {
  const reader = new AbortController();
  for (const event of ["wheel", "touchstart", "pointerdown", "keydown"])
    addEventListener(event, () => reader.abort(), { signal, passive: true });
  let [height, changedAt] = [];
  (function hold() {
    if (signal.aborted || reader.signal.aborted) return;
    const element = main.querySelector(`[data-place="${CSS.escape(name)}"]`);
    if (element) {
      scrollBy(0, element.getBoundingClientRect().top - top);
      if (height !== main.offsetHeight) [height, changedAt] = [main.offsetHeight, Date.now()];
    }
    if (!element || Date.now() - changedAt < SETTLE_MS) requestAnimationFrame(hold);
  })();
}

/** Call it once a page is drawn. `signal` aborts when the reader leaves, while the page is still there. */
export function keepPlace(main, signal) {
  if (!history.state?.entry) history.replaceState({ entry: newId("entry") }, "");
  const { entry } = history.state;
  if (places.get(entry)) returnTo(places.get(entry), main, signal);
  signal.addEventListener("abort", () => places.set(entry, current(main)));
}
