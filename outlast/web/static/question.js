// A question that an agent has put to a person.

import { address, post } from "./api.js";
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
  #sent = null;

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
    return this.#sent !== null || !this.#text.value;
  }

  showPending({ by, text }) {
    if (!this.isClosed) this.closeAsPending(prose(by ?? "Someone"), " has answered: ", prose(text || "go on"));
  }

  settle(isOpen) {
    if (isOpen) return;
    if (this.#sent !== null) this.close(h("b", "Answered"), this.#sent && [": ", prose(this.#sent)]);
    else
      this.close(
        "This is no longer open: it was answered, or its task ended.",
        this.#text.value && [" You had written: ", prose(this.#text.value)],
      );
    this.isSettled = true;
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
    await post(address("task/answer", { id: this.item.task }), {
      question: this.item.id,
      text,
      id: this.#draft.messageId(text),
    });
    this.#sent = text;
    this.#draft.clear();
    this.closeAsPending("Your answer is accepted. The agent has yet to read it.");
    this.tellAnswered();
  }
}
