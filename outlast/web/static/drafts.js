// What was typed and not yet sent. It lasts through Back, a reload and a failed send, for as long as the tab.

import { newId } from "./api.js";

export class Draft {
  #key;
  #values;

  constructor(...name) {
    this.#key = `outlast-draft ${JSON.stringify(name)}`;
    this.#values = JSON.parse(sessionStorage.getItem(this.#key)) ?? {};
  }

  get(name) {
    return this.#values[name];
  }

  set(name, value) {
    this.#values[name] = value;
    try {
      sessionStorage.setItem(this.#key, JSON.stringify(this.#values));
    } catch {
      sessionStorage.removeItem(this.#key); // It is over the browser's quota. An older draft would mislead.
    }
  }

  /** Give a control its kept value, and keep what is typed into it. */
  bind(name, control) {
    control.value = this.get(name) ?? control.value;
    control.addEventListener("input", () => this.set(name, control.value));
    return control;
  }

  /** The same for as long as the text is, so that sending it again after a lost answer says it once. */
  messageId(text) {
    if (this.get("sent")?.text !== text) this.set("sent", { text, id: newId("message") });
    return this.get("sent").id;
  }

  clear() {
    this.#values = {};
    sessionStorage.removeItem(this.#key);
  }
}
