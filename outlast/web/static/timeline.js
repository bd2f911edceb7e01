// A window on a task's steps. The rest stay on the server.

import { address, get } from "./api.js";
import { button, guarded, h, problemLine, refill } from "./dom.js";
import { STEP_QUERY } from "./feed.js";
import { count } from "./format.js";
import { actionLines, stepItem } from "./step.js";

const PAGE = 40;
const MAX_SHOWN = 200;

export class Timeline {
  /** The steps from `#first` up to `#next` are shown, of those up to `#last`. */
  #first = 0;
  #next = 0;
  #last = -1;
  #before = null;
  #id;
  #actions = {};
  #repeated = null;
  #list = h("ol.steps", { "aria-label": "Steps" });
  #problem = problemLine();
  #earlier = button(
    "",
    guarded(this.#problem, () => this.#showEarlier()),
    ".more",
  );
  #later = button(
    "",
    guarded(this.#problem, () => this.#showLater()),
    ".more",
  );
  element = h("div.timeline", this.#earlier, this.#list, this.#later, this.#problem);

  constructor(id) {
    this.#id = id;
    this.#label();
  }

  /** Show the page with the step `wanted`, or else the last one. Returns the first step to follow. */
  async open(last, wanted) {
    this.#first = this.#next = Math.max(0, Math.min(wanted === null ? last - PAGE + 1 : wanted - 2, last));
    await this.#showLater(wanted === null);
    this.#last = this.#next ? Math.max(this.#last, last) : -1;
    this.#label();
    return this.#last + 1;
  }

  /** Someone who reads further up keeps their place: once the window is full, new steps wait behind a button. */
  add(entry, isFollowed) {
    this.#last = Math.max(this.#last, entry.step);
    if (entry.step === this.#next && (isFollowed || this.#list.children.length < MAX_SHOWN)) {
      this.#append(entry);
      this.#trim("start");
    }
    this.#label();
  }

  item(step) {
    return this.#list.querySelector(`[data-step="${step}"]`);
  }

  /** Those that the card of an approval or of a question shows already. */
  hideCalls(keys, isAsking) {
    const asking = isAsking && this.#list.querySelector('.model [data-tool="ask_user"]');
    for (const call of this.#list.querySelectorAll("[data-call]"))
      call.hidden = call === asking || keys.includes(call.dataset.call);
  }

  /** `actions` has a list for each step. They come later than the step, which is drawn without them at first. */
  showActions(actions) {
    this.#actions = actions;
    for (const item of this.#list.children) this.#update(item);
  }

  /** Hide the reply that led to the result at this step, which repeats it. With null, none is hidden. */
  hideReply(step) {
    // Checks, and a harness's exit, come between the two.
    const replies = [...this.#list.querySelectorAll(".model, .attempts")].map((item) => Number(item.dataset.step));
    this.#repeated = step !== null && this.#next > step ? replies.findLast((each) => each <= step) : null;
    for (const item of this.#list.children) this.#update(item);
  }

  #update(item) {
    const step = Number(item.dataset.step);
    // The step that keeps an attempt has all of that attempt's replies, and the last one is the result.
    const reply = [...item.querySelectorAll(".reply")].at(-1);
    const actions = this.#actions[step];
    if (actions) refill(item.querySelector(".acted"), actions, () => actionLines(actions));
    if (reply) reply.hidden = step === this.#repeated;
    return item;
  }

  /** The views of the calls whose results this step has, by their ids, if their reply is on the page. */
  #callsOf({ kind, call, description }) {
    const reply = kind === "tool" && call && this.item(parseInt(call.key));
    const views = reply ? [...reply.querySelectorAll("[data-call]")] : [];
    const ids = description.parts.map((part) => part.call_id);
    const own = views.filter(({ dataset }) => dataset.call === call.key || ids.includes(dataset.callId));
    for (const view of own) view.hidden = false;
    return new Map(own.map((view) => [view.dataset.callId, view]));
  }

  #draw(entry, before, opensChanges) {
    return this.#update(stepItem(this.#id, entry, { before, calls: this.#callsOf(entry), opensChanges }));
  }

  #append(entry, opensChanges) {
    this.#list.append(this.#draw(entry, this.#before, opensChanges));
    [this.#before, this.#next] = [entry, entry.step + 1];
  }

  /** The steps in a range, each with the one before it. */
  async #read(from, to) {
    const first = Math.max(0, from - 1);
    const entries = await get(address("task/log", { id: this.#id, first, limit: to - first, ...STEP_QUERY }));
    return entries.map((entry, place) => [entry, entries[place - 1]]).filter(([entry]) => entry.step >= from);
  }

  async #showLater(opensLastChange = false) {
    const pairs = await this.#read(this.#next, this.#next + PAGE);
    const changed = opensLastChange && pairs.findLast(([entry]) => entry.files_changed);
    for (const pair of pairs) {
      if (pair[0].step !== this.#next) continue;
      this.#before = pair[1];
      this.#append(pair[0], pair === changed);
    }
    this.#last = Math.max(this.#last, this.#next - 1);
    this.#trim("start");
    this.#label();
  }

  async #showEarlier() {
    const [end, top] = [this.#first, this.#list.firstChild];
    const pairs = await this.#read(Math.max(0, end - PAGE), end);
    if (this.#first !== end) return;
    for (const [entry, before] of pairs) this.#list.insertBefore(this.#draw(entry, before), top);
    this.#first -= pairs.length;
    this.#trim("end");
    this.#label();
  }

  #trim(side) {
    while (this.#list.children.length > MAX_SHOWN) {
      this.#list[side === "start" ? "firstChild" : "lastChild"].remove();
      if (side === "start") this.#first += 1;
      else this.#next -= 1;
    }
  }

  #label() {
    const left = this.#last + 1 - this.#next;
    Object.assign(this.#earlier, { hidden: !this.#first, textContent: `Show earlier (${count(this.#first, "step")})` });
    Object.assign(this.#later, { hidden: left <= 0, textContent: `Show later (${count(left, "step")})` });
  }
}
