// The output of the step under way.

import { fill, h } from "./dom.js";
import { asInTerminal, prose } from "./text.js";

const MAX_CHARACTERS = 64_000;

export class LiveOutput {
  #block = h("pre.live", {
    "aria-label": "Live output",
    role: "log",
    "aria-live": "off",
    tabindex: 0,
    onscroll: () => this.#draw(),
  });
  #note = h("p.remark", { hidden: true }, "The task ended during this step, so its output is in no checkpoint.");
  #text = "";
  #drawn = "";
  element = h("div.in-progress", { hidden: true }, this.#block, this.#note);

  add({ text, restart }) {
    this.#text = ((restart ? "" : this.#text) + text).slice(-MAX_CHARACTERS);
    this.#note.hidden = true;
    this.#draw(restart && !text);
  }

  clear() {
    this.add({ text: "", restart: true });
  }

  /** `stored` is what the server kept of it, which is all there is after a reload. */
  showCutShort(stored) {
    if (stored) this.add({ text: stored, restart: true });
    this.#note.hidden = false;
  }

  #draw(isForced = false) {
    const block = this.#block;
    const isAtEnd = block.scrollHeight - block.scrollTop - block.clientHeight < 8;
    const text = asInTerminal(this.#text);
    // Once the start is cut off, new text would move the lines of someone who has scrolled up. It waits for them.
    if (text === this.#drawn || !(isAtEnd || isForced || this.#text.length < MAX_CHARACTERS)) return;
    const { scrollTop } = block;
    this.#drawn = text;
    fill(block, prose(text));
    this.element.hidden = !text;
    block.scrollTop = isAtEnd ? block.scrollHeight : scrollTop;
  }
}
