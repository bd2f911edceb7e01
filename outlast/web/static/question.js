// A question that an agent has put to a person.

import { address, post } from "./api.js";
import { Card } from "./card.js";
import { button, guarded, h, submitOnCtrlEnter } from "./dom.js";
import { Draft } from "./drafts.js";
import { markdown } from "./markdown.js";
import { mayDecide } from "./session.js";
import { exact, prose } from "./text.js";

export class QuestionCard extends Card {
  #question;
  #draft;
  #text = h("textarea", { rows: 1, placeholder: "Your answer", "aria-label": "Answer", onkeydown: submitOnCtrlEnter });
  #sent = null;

  constructor(question, showsTask) {
    super();
    this.#question = question;
    this.#draft = new Draft("answer", question.task, question.id);
    this.#draft.bind("text", this.#text);
    this.draw(".question", "Question", question, {
      showsTask,
      heading: [exact(question.agent ?? "The agent"), question.is_optional ? " waits for your answer" : " asks"],
      body: question.text && markdown(question.markdown, question.text),
      controls: mayDecide() ? this.#controls() : h("p.muted", "Your token may not answer."),
    });
  }

  get holdsNothing() {
    return this.#sent !== null || !this.#text.value;
  }

  showPending({ by, text }) {
    if (!this.element.classList.contains("closed")) this.#closeAsPending([prose(by ?? "Someone"), " has answered: ", prose(text || "go on")]);
  }

  async settle() {
    const typed = this.#text.value && [" You had written: ", prose(this.#text.value)];
    this.close(this.#sent === null ? ["This is no longer open: it was answered, or its task ended.", typed] : [h("b", "Answered"), this.#sent && [": ", prose(this.#sent)]]);
    this.isSettled = true;
  }

  #controls() {
    const { choices, is_optional } = this.#question;
    const choose = (label, text) => button(label, guarded(this.problem, () => this.#answer(text)));
    this.#text.required = true;
    return [
      choices.length > 0 && h("div.choices", choices.map((choice) => choose(prose(choice), choice))),
      h("form.actions", { onsubmit: guarded(this.problem, () => this.#answer(this.#text.value)) }, this.#text, h("button.primary", "Answer"), is_optional && choose("Let it go on", "")),
    ];
  }

  async #answer(text) {
    await post(address("task/answer", { id: this.#question.task }), { question: this.#question.id, text, id: this.#draft.messageId(text) });
    this.#sent = text;
    this.#draft.clear();
    this.#closeAsPending("Your answer is accepted. The agent has yet to read it.");
    this.tellAnswered();
  }

  #closeAsPending(words) {
    this.close(h("span.pending", h("span", words)));
  }
}
