// All that waits for a person: approvals, requests for network access, and questions.

import { address, get } from "./api.js";
import { ApprovalCard } from "./approval.js";
import { h, problemLine, refill } from "./dom.js";
import { number } from "./format.js";
import { link } from "./links.js";
import { poll } from "./poll.js";
import { QuestionCard } from "./question.js";

const keyOf = (task, id) => JSON.stringify([task, id]);

/** Cards in the order of their coming. One that has closed stays, and says what became of it. */
export class CardList {
  element = h("div.cards");
  #cards = new Map();
  #open = new Set();
  #task;

  /** `task` is the one whose page this is on. */
  constructor(task = null) {
    this.#task = task;
  }

  update({ approvals, questions }) {
    const items = [...questions.map((item) => [item, QuestionCard]), ...approvals.map((item) => [item, ApprovalCard])];
    const wasOpen = this.#open;
    this.#open = new Set(items.map(([item]) => keyOf(item.task, item.id)));
    for (const [item, Kind] of items) {
      const key = keyOf(item.task, item.id);
      // A task that is resumed asks again what it had asked.
      if (!this.#cards.has(key) || (!wasOpen.has(key) && this.#cards.get(key).isSettled)) {
        this.#cards.get(key)?.element.remove();
        this.#cards.set(key, new Kind(item, item.task !== this.#task));
        this.element.append(this.#cards.get(key).element);
      }
      this.#cards.get(key).update(item);
    }
  }

  /** Returns the actions that belong to no card. */
  showPending(actions) {
    return actions.filter((action) => {
      const card = [...this.#cards.values()].find(({ item }) => item.id === action.answers);
      card?.showPending(action);
      return !card;
    });
  }

  async settle(signal) {
    const unsettled = [...this.#cards].filter(([, card]) => !card.isSettled);
    await Promise.all(unsettled.map(([key, card]) => card.settle(this.#open.has(key), signal)));
  }

  /** A task's steps tell what was decided, so on its page old cards go once none is open beside them. */
  tidy() {
    if (this.#open.size) return;
    for (const [key, card] of this.#cards) {
      if (card.isSettled && card.holdsNothing && this.#cards.delete(key)) card.element.remove();
    }
  }
}

export function inboxPage(query, signal) {
  document.title = "Inbox · Outlast";
  const label = query.get("label");
  const [problem, cards, foot] = [problemLine(), new CardList(), h("div")];
  const onchange = ({ target }) => (location.hash = link("inbox", { label: target.value || null }));
  const labels = h("select", { "aria-label": "Label", hidden: true, onchange });

  poll(
    async (signal) => {
      const inbox = await get(address("inbox", { label }), signal);
      const left = inbox.total - inbox.approvals.length - inbox.questions.length;
      const choices = [...new Set([...inbox.labels, label].filter(Boolean))];
      cards.update(inbox);
      refill(labels, choices, () => [
        h("option", { value: "" }, "Any label"),
        choices.map((value) => h("option", { value, selected: value === label }, value)),
      ]);
      labels.hidden = !choices.length;
      refill(foot, [inbox.total, left], () => [
        !inbox.total && h("p.empty", "Nothing is waiting for you."),
        left > 0 && h("p.empty", `${number(left)} more will show as these are answered.`),
      ]);
      await cards.settle(signal);
    },
    2000,
    signal,
    problem,
  );

  return h("div.narrow", h("div.title", h("h1", "Inbox"), labels), problem, cards.element, foot);
}
