// All that the desk knows of one task, kept current. The pages of a task listen to it.

import { address, events, get, post } from "./api.js";
import { problemLine } from "./dom.js";
import { poll } from "./poll.js";

/** How steps are asked for. Nearly all of them fit. */
export const STEP_QUERY = { clip: 20_000, described: true };
const FILES_IN_SUMMARY = 8;

export const hasEnded = ({ state }) => ["completed", "failed", "cancelled"].includes(state);

const idsOf = (...items) =>
  items
    .flat()
    .map(({ id }) => id)
    .sort();

/**
 * Tells of `status`, `step` and `output` as the stream brings them, and of `workspace` when a step changes files.
 * `outline`, `pending`, `inbox`, `actions`, `links`, `changes` and `family` are fetched only if someone listens, and
 * only when due. `tick` follows each round of those.
 */
export class TaskFeed {
  status = null;
  problems = [problemLine(), problemLine()];
  #listeners = new Map();
  #fetchedFor = new Map();
  #next;
  #workspace;
  #actions = 0;
  #mayHaveResumed = false;
  #wakers = [];

  constructor(id, signal) {
    this.id = id;
    this.signal = signal;
  }

  on(name, listener) {
    this.#listeners.set(name, [...(this.#listeners.get(name) ?? []), listener]);
  }

  /** `open` gets the first status, and returns the first step to follow. */
  start(open = ({ step }) => step) {
    this.#wakers = [
      poll((signal) => this.#refresh(signal), 1500, this.signal, this.problems[1]),
      poll((signal) => this.#follow(open, signal), 2000, this.signal, this.problems[0]),
    ];
  }

  async act(verb, body) {
    await post(address(`task/${verb}`, { id: this.id }), body);
    this.acted();
  }

  acted() {
    this.#actions += 1;
    this.#mayHaveResumed = true;
    for (const wake of this.#wakers) wake();
  }

  #tell(name, value) {
    if (name === "status") this.status = value;
    return Promise.all((this.#listeners.get(name) ?? []).map((listener) => listener(value)));
  }

  #get(route, signal, query = {}) {
    return get(address(route, { id: this.id, ...query }), signal);
  }

  async #follow(open, signal) {
    if (this.#next === undefined) {
      const status = await this.#get("task", signal);
      this.#next = await open(status);
      this.#tell("status", status);
      this.#wakers[0]();
    } else if (hasEnded(this.status) && !this.#mayHaveResumed) {
      // Someone else may resume it. The log tells that without sending a large result again and again.
      if (!(await this.#get("task/log", signal, { first: this.#next, limit: 1, clip: 100 })).length) return;
    }
    this.#mayHaveResumed = false;
    for await (const [name, data] of events(
      address("task/events", { id: this.id, first: this.#next, ...STEP_QUERY }),
      signal,
    )) {
      this.problems[0].textContent = "";
      if (name === "failure") throw new Error(data.message);
      this.#tell(name, name === "status" ? data.status : data);
      if (name === "status") this.#wakers[0]();
      if (name === "step") this.#noteStep(data);
    }
  }

  #noteStep({ step, workspace, files_changed }) {
    if (this.#workspace && files_changed) this.#tell("workspace", step);
    [this.#next, this.#workspace] = [step + 1, workspace];
  }

  async #refresh(signal) {
    if (!this.status) return;
    // The stream leaves out a status in which only these differ. The rest must not come before its steps.
    if (this.status.step < this.#next - 1 && !hasEnded(this.status)) {
      const [before, { step, usage, doing }] = [this.status, await this.#get("task", signal)];
      if (this.status === before) this.#tell("status", { ...before, step, usage, doing });
    }
    const { state, agent, step, approvals, question, children, warnings } = this.status;
    const conflicts = warnings.some((warning) => warning.includes("merge conflict")) && [warnings, this.#workspace];
    const whileOpen = (everyMs) => (hasEnded(this.status) ? [state, step] : Math.floor(Date.now() / everyMs));
    // An approval or a question may be fetched before the step that asks it has come, so the step counts too.
    const next = this.#next;
    const askedFacts = (ids) => [state === "paused", ids, ids.length > 0 && next];
    const fetchWhen = async (name, facts, route, { query, factsOf = () => facts } = {}) => {
      if (!this.#listeners.has(name) || this.#fetchedFor.get(name) === JSON.stringify(facts)) return;
      const value = await this.#get(route, signal, query);
      await this.#tell(name, value);
      this.#fetchedFor.set(name, JSON.stringify(factsOf(value)));
    };
    await Promise.all([
      fetchWhen("outline", [state, agent, this.#next > 0, hasEnded(this.status) && step, conflicts], "task/outline"),
      // The answer may hold something that opened and closed between two statuses, so its own ids count.
      fetchWhen("inbox", askedFacts(idsOf(approvals, question ?? [])), "inbox", {
        factsOf: (inbox) => askedFacts(idsOf(inbox.approvals, inbox.questions)),
      }),
    ]);
    await Promise.all([
      fetchWhen("pending", [whileOpen(1000), state, this.#actions], "task/pending"),
      fetchWhen("actions", [whileOpen(5000), state, this.#actions], "task/actions"),
      // A pull request is opened a moment after its task has ended.
      fetchWhen("links", [Math.floor(Date.now() / 5000)], "task/links"),
      this.#next > 0 &&
        fetchWhen("changes", [this.#workspace], "task/diff", { query: { patches: false, limit: FILES_IN_SUMMARY } }),
      fetchWhen(
        "family",
        [Math.floor(Date.now() / 10_000), state, children.map((child) => child.state)],
        "task/family",
      ),
    ]);
    await this.#tell("tick", signal);
  }
}
