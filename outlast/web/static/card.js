// What the cards of approvals and questions share.

import { fill, h, problemLine } from "./dom.js";
import { taskLink } from "./links.js";
import { prose } from "./text.js";

/** A card is made once and never redrawn, so that what is typed into it survives. */
export class Card {
  problem = problemLine();
  outcome = h("p.outcome", { role: "status", tabindex: -1 });
  footer = h("footer");
  /** Whether its fate is known and shown. */
  isSettled = false;

  /** `item` has the `task` and its `title`, which are left out on that task's own page. */
  draw(selector, label, item, { heading, facts, body, controls, showsTask }) {
    const task = showsTask && h("a.of-task", { href: taskLink(item.task) }, prose(item.title || item.task));
    this.element = h(`article.card.asks${selector}`, { "aria-label": label },
      h("header", task, h("h2", heading), h("span.facts", showsTask && item.title && h("code", prose(item.task)), facts)),
      body, this.problem, fill(this.footer, controls, this.outcome),
    );
  }

  /** Replace the controls with words. The card keeps its height, so no other button slides under the pointer. */
  close(...words) {
    const hadFocus = this.footer.contains(document.activeElement);
    this.footer.style.minHeight ||= `${this.footer.offsetHeight}px`;
    this.element.classList.add("closed");
    for (const part of [...this.footer.children]) if (part !== this.outcome) part.remove();
    fill(this.outcome, words);
    if (hadFocus) this.outcome.focus({ preventScroll: true });
  }

  tellAnswered() {
    this.element.dispatchEvent(new Event("answered", { bubbles: true }));
  }
}
