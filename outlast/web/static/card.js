// What the cards of approvals and questions share.

import { fill, h, problemLine } from "./dom.js";
import { taskLink } from "./links.js";
import { prose } from "./text.js";

/** A card is made once and never redrawn, so that what is typed into it survives. */
export class Card {
  problem = problemLine();
  #outcome = h("p.outcome", { role: "status", tabindex: -1 });
  #controls = h("div.controls");
  #paused = h("p.notice", { hidden: true }, "The task is paused. It acts on this only once it is resumed.");
  #footer = h("footer");
  /** Whether its fate is known and shown. */
  isSettled = false;

  /** `item` has the `task` and its `title`, which are left out on that task's own page. */
  draw(selector, label, item, { heading, facts, body, controls, showsTask }) {
    const task = showsTask && h("a.of-task", { href: taskLink(item.task) }, prose(item.title || item.task));
    const root =
      showsTask && item.root && h("span", "part of ", h("a", { href: taskLink(item.root) }, prose(item.root)));
    this.item = item;
    this.element = h(
      `article.card.asks${selector}`,
      { "aria-label": label },
      h(
        "header",
        task,
        h("h2", heading),
        h("span.facts", showsTask && item.title && h("code", prose(item.task)), root, facts),
      ),
      body,
      this.#paused,
      this.problem,
      fill(this.#footer, fill(this.#controls, controls), this.#outcome),
    );
  }

  /** Take the latest listing of the item. Only whether its task is paused can change. */
  update({ paused }) {
    this.#paused.hidden = !paused;
  }

  /** Whether what the reader sent or typed here is not what counts. */
  get isLost() {
    return this.element.classList.contains("lost");
  }

  set isLost(value) {
    this.element.classList.toggle("lost", value);
  }

  get isClosed() {
    return this.#controls.hidden;
  }

  /** Replace the controls with words. The card keeps its height, so no other button slides under the pointer. */
  close(...words) {
    const hadFocus = this.#footer.contains(document.activeElement);
    this.#footer.style.minHeight ||= `${this.#footer.offsetHeight}px`;
    this.#setClosed(true);
    fill(this.#outcome, words);
    if (hadFocus) this.#outcome.focus({ preventScroll: true });
  }

  closeAsPending(...words) {
    this.isSettled = false; // The receipt of an answer may come after the news that the card has closed.
    this.close(h("span.pending", h("span", words)));
  }

  reopen() {
    this.#setClosed(false);
    fill(this.#outcome);
  }

  tellAnswered() {
    this.element.dispatchEvent(new Event("answered", { bubbles: true }));
  }

  #setClosed(isClosed) {
    this.#controls.hidden = isClosed;
    this.element.classList.toggle("closed", isClosed);
    for (const editor of this.element.querySelectorAll("textarea")) editor.readOnly = isClosed;
  }
}
