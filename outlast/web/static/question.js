// A question that an agent has put to a person.

import { address, get, post } from "./api.js";
import { Card } from "./card.js";
import { button, guarded, h, submitOnCtrlEnter } from "./dom.js";
import { Draft } from "./drafts.js";
import { markdown } from "./markdown.js";
import { mayDecide } from "./session.js";
import { exact, prose } from "./text.js";

/** By the question's kind: its heading, and the button that sends the empty answer. */
const KINDS = {
  question: [" asks"],
  go_on: [" waits for your answer", "Let it go on"],
  accept: [" has replied, and waits for your answer", "Accept"],
};

export class QuestionCard extends Card {
  #draft;
  #text = h("textarea", {
    rows: 1,
    required: true,
    placeholder: "Your answer",
    "aria-label": "Answer",
    onkeydown: submitOnCtrlEnter,
  });
  /** The `id` and `text` that were sent from this card. They only tell whose answer the recorded one is. */
  #sent = null;
  /** Whether the agent gets that text all the same, as a message. */
  #isDelivered = false;

  constructor(question, showsTask) {
    super();
    const [heading, goOn] = KINDS[question.kind];
    // On the task's own page, the reply that is held back stands right above.
    const showsText = showsTask || question.kind === "question";
    this.#draft = new Draft("answer", question.task, question.id);
    this.#draft.bind("text", this.#text);
    this.draw(".question", "Question", question, {
      showsTask,
      heading: [exact(question.agent ?? "The agent"), heading],
      body: showsText && question.text && markdown(question.markdown, question.text),
      controls: mayDecide() ? this.#form(question.choices, goOn) : h("p.muted", "Your token may not answer."),
    });
  }

  get holdsNothing() {
    return !this.isLost;
  }

  showPending({ by, text }) {
    if (!this.isClosed) this.closeAsPending(prose(by ?? "Someone"), " has answered: ", prose(text || "go on"));
  }

  async settle(isOpen, signal) {
    if (!isOpen) await this.#showRecord(false, signal);
  }

  /** Say what the server has recorded, and what became of the reader's own words if they are not that. */
  async #showRecord(isOpen, signal) {
    const answer = await get(address("task/given-answer", { id: this.item.task, question: this.item.id }), signal);
    if (this.isSettled && isOpen) return this.#showRecord(false, signal);
    const isOwn = Boolean(answer) && answer.id === this.#sent?.id;
    const unused = !isOwn && (this.#sent?.text || this.#text.value);
    this.isLost = !isOwn && Boolean(this.#sent || unused);
    const words = [
      this.#sent && !isOwn && "Your answer did not count. ",
      answer
        ? [h("b", "Answered"), answer.by && [" by ", prose(answer.by)], ": ", prose(answer.text || "go on")]
        : "This closed without an answer.",
      unused &&
        h("span.own", this.#isDelivered ? "The agent reads yours as a message: " : "You had written: ", prose(unused)),
    ];
    if (isOpen && isOwn) this.closeAsPending(words, h("span.own", "The agent has yet to read it."));
    else this.close(words);
    this.isSettled = !isOpen;
  }

  #form(choices, goOn) {
    const choose = (label, text) =>
      button(
        label,
        guarded(this.problem, () => this.#answer(text)),
      );
    const onsubmit = guarded(this.problem, () => this.#answer(this.#text.value));
    return [
      choices.length > 0 &&
        h(
          "div.choices",
          choices.map((choice) => choose(prose(choice), choice)),
        ),
      h("form.actions", { onsubmit }, this.#text, h("button.primary", "Answer"), goOn && choose(goOn, "")),
    ];
  }

  async #answer(text) {
    this.#sent = { id: this.#draft.messageId(text), text };
    await post(address("task/answer", { id: this.item.task }), { question: this.item.id, ...this.#sent }).catch(
      (error) => {
        if (!["question_closed", "answered_second", "task_ended"].includes(error.kind)) throw error;
        this.#isDelivered = error.kind === "answered_second";
      },
    );
    this.#draft.clear();
    await this.#showRecord(true);
    this.tellAnswered();
  }
}
