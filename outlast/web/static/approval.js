// An approval: exactly what will run, and the decision on it.

import { address, get, newId, post } from "./api.js";
import { argumentsView } from "./calls.js";
import { Card } from "./card.js";
import { button, field, guarded, h } from "./dom.js";
import { time } from "./format.js";
import { about, mayDecide } from "./session.js";
import { escapeUnseen, exact, prose } from "./text.js";

// The arguments stay JSON text from the server to the editor and back: parsing would round large integers.
function editable(pairs) {
  const lines = pairs.map(([name, json]) => `  ${JSON.stringify(name)}: ${json.replaceAll("\n", "\n  ")}`);
  return escapeUnseen(`{\n${lines.join(",\n")}\n}`);
}

function withArguments(verdict, json) {
  let parsed;
  try {
    parsed = JSON.parse(json);
  } catch (error) {
    throw new Error(`The arguments are not valid JSON: ${error.message}`);
  }
  if (!json.trimStart().startsWith("{") || !parsed) throw new Error("The arguments must be a JSON object.");
  return `${JSON.stringify(verdict).slice(0, -1)},"arguments":${json}}`;
}

export function decisionWords({ approved, arguments: edit, by, reason, expired, at }) {
  const verdict = expired ? "Expired" : approved ? `Approved${edit ? " with an edit" : ""}` : "Rejected";
  return [h("b", verdict), by && [" by ", prose(by)], " at ", time(at), reason && [": ", prose(reason)]];
}

function heading({ agent, tool }) {
  return [
    exact(agent),
    tool === "request_network" ? " asks for network access" : [" asks to run ", h("code", exact(tool))],
  ];
}

function networkRequest({ tool, arguments: { hosts, reason, ...others } }) {
  const fits =
    tool === "request_network" &&
    typeof reason === "string" &&
    Array.isArray(hosts) &&
    hosts.every((host) => typeof host === "string");
  return (
    fits &&
    !Object.keys(others).length && [
      h(
        "ul.hosts",
        hosts.map((host) => h("li", h("code", exact(host)))),
      ),
      h("p.prose", prose(reason)),
    ]
  );
}

export class ApprovalCard extends Card {
  #pairs;
  /** What was sent from this card, if anything. */
  #sent = null;
  #awaitedId = null;
  #refusedId;
  #reason = h("input", { maxlength: 4000, placeholder: "Reason (optional)", "aria-label": "Reason" });
  #editor = h("textarea.code", { spellcheck: "false", autocapitalize: "off", autocorrect: "off" });
  #editing = field("Arguments", this.#editor, "As JSON. They are checked again before the call runs.");

  constructor(approval, showsTask) {
    super();
    this.#pairs = Object.entries(approval.arguments_json);
    this.#editing.hidden = true;
    const shown = h("div.call", networkRequest(approval) || argumentsView(approval.tool, this.#pairs));
    this.draw(".approval", `Approval of ${approval.tool}`, approval, {
      showsTask,
      heading: heading(approval),
      facts: [time(approval.opened_at), approval.expires_at && h("span", "expires ", time(approval.expires_at))],
      body: [
        approval.truncated &&
          h(
            "p.problem",
            "The store did not give the whole arguments, so these are cut short. Reload before you approve.",
          ),
        approval.notice && h("p.notice", prose(approval.notice)),
        shown,
        this.#editing,
      ],
      controls: mayDecide() ? this.#buttons(shown) : h("p.muted", "Your token may not decide."),
    });
  }

  /** Whether taking the card away would lose nothing that its reader typed or has yet to learn. */
  get holdsNothing() {
    return this.#sent
      ? this.isSettled && !this.element.classList.contains("lost")
      : this.#editing.hidden && !this.#reason.value;
  }

  /** A decision that was sent from anywhere is in line. */
  showPending({ id, by, text }) {
    if (!this.isClosed && id !== this.#refusedId) this.#awaitWorker(id, prose(by ?? "Someone"), ` has sent “${text}”.`);
  }

  /** Find out what became of it, if it has closed or a decision is in line. */
  async settle(isOpen, signal) {
    if (isOpen && !this.#awaitedId) return this.reopen(); // A listing may miss a task for a moment.
    if (!this.isClosed) this.close("This is no longer open.");
    const { decision, refusal } = await get(
      address("task/decision", { id: this.item.task, approval: this.item.id, sent: this.#awaitedId }),
      signal,
    );
    if (decision) {
      this.#show(decision);
    } else if (refusal && isOpen) {
      [this.#sent, this.#awaitedId, this.#refusedId] = [null, null, this.#awaitedId];
      this.problem.textContent = `The decision was refused. ${refusal.message}`;
      this.reopen();
    } else if (refusal) {
      this.close("This closed without a decision, and the call did not run.");
      this.isSettled = true;
    }
  }

  #buttons(shown) {
    const act = guarded(this.problem, (event) => this.#decide(event.target === approve));
    const approve = button("Approve", act, ".primary");
    const edit = button("Edit", () => {
      [shown.hidden, this.#editing.hidden] = [this.#editing.hidden, shown.hidden];
      approve.textContent = shown.hidden ? "Approve edit" : "Approve";
      edit.textContent = shown.hidden ? "Discard edit" : "Edit";
      this.#editor.value = editable(this.#pairs);
      this.#editor.rows = Math.min(20, this.#editor.value.split("\n").length + 1);
      this.#editor.focus();
    });
    return h("div.actions", this.#reason, approve, edit, button("Reject", act, ".danger"));
  }

  async #decide(approved) {
    const verdict = {
      id: newId("decision"),
      approval: this.item.id,
      approved,
      reason: this.#reason.value.trim() || null,
    };
    const isEdited = approved && !this.#editing.hidden && this.#editor.value !== editable(this.#pairs);
    const body = isEdited ? withArguments(verdict, this.#editor.value) : verdict;
    const { decision } = await post(address("task/decide", { id: this.item.task }), body).catch((error) => {
      if (error.kind !== "already_decided") throw error;
      return error;
    });
    this.#sent = { approved, isEdited };
    if (decision) this.#show(decision);
    else this.#awaitWorker(verdict.id, "Your decision is accepted.");
    this.tellAnswered();
  }

  #awaitWorker(id, ...words) {
    this.#awaitedId = id ?? "unnamed";
    this.closeAsPending(words, " It takes effect when a worker runs, unless another came first.");
  }

  #show(decision) {
    const sent = this.#sent;
    const isLost =
      Boolean(sent) &&
      (decision.by !== about.name ||
        decision.approved !== sent.approved ||
        (sent.approved && Boolean(decision.arguments) !== sent.isEdited));
    this.element.classList.toggle("lost", isLost);
    this.close(isLost && "Your decision did not count. ", decisionWords(decision));
    this.isSettled = true;
  }
}
