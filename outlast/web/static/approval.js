// An approval: exactly what will run, and the decision on it.

import { address, get, newId, post } from "./api.js";
import { argumentsView, callView } from "./calls.js";
import { Card } from "./card.js";
import { button, field, fill, guarded, h } from "./dom.js";
import { Draft } from "./drafts.js";
import { time } from "./format.js";
import { patchFiles } from "./patch.js";
import { mayDecide } from "./session.js";
import { escapeUnseen, exact, fileName, prose } from "./text.js";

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

function heading({ agent, tool, review }) {
  if (review) return [exact(agent), " asks to keep a change"];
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

/** A change that has been made already, and is kept only if it is approved. */
function reviewView({ paths, diff }) {
  return [
    h(
      "p.caption",
      h("b", "To review"),
      paths.map((path, place) => [place ? ", " : " ", fileName(path)]),
    ),
    patchFiles(diff),
  ];
}

export class ApprovalCard extends Card {
  #pairs;
  #draft;
  /** The request that this card has sent. The server tells whether it won, and the card never judges that itself. */
  #sent = null;
  #awaitedId = null;
  #refusedId;
  #shown = h("div.call");
  #reason = h("input", { maxlength: 4000, placeholder: "Reason (optional)", "aria-label": "Reason" });
  #editor = h("textarea.code", { spellcheck: "false", autocapitalize: "off", autocorrect: "off" });
  #editing = field("Arguments", this.#editor, "As JSON. They are checked again before the call runs.");

  constructor(approval, showsTask) {
    super();
    const { tool, review } = approval;
    this.#pairs = Object.entries(approval.arguments_json);
    this.#draft = new Draft("approval", approval.task, approval.id);
    this.#draft.bind("reason", this.#reason);
    this.#draft.bind("edit", this.#editor);
    this.#editing.hidden = true;
    if (!review || this.#pairs.length) fill(this.#shown, networkRequest(approval) || argumentsView(tool, this.#pairs));
    this.draw(".approval", review ? "Review of a change" : `Approval of ${tool}`, approval, {
      showsTask,
      heading: heading(approval),
      facts: [time(approval.opened_at), approval.expires_at && h("span", "expires ", time(approval.expires_at))],
      body: [
        approval.truncated &&
          h("p.problem", "The store did not give all of this, so it is cut short. Reload before you approve."),
        approval.notice && h("p.notice", prose(approval.notice)),
        this.#shown,
        review && reviewView(review),
        this.#editing,
      ],
      controls: mayDecide() ? this.#buttons(!review) : h("p.muted", "Your token may not decide."),
    });
  }

  /** Whether taking the card away would lose nothing that its reader typed or has yet to learn. */
  get holdsNothing() {
    return this.#sent ? !this.isLost : this.#editing.hidden && !this.#reason.value;
  }

  /** A decision that was sent from anywhere is in line. */
  showPending({ id, by, text }) {
    if (!this.isClosed && id !== this.#refusedId) this.#awaitWorker(id, prose(by ?? "Someone"), ` has sent “${text}”.`);
  }

  /** Find out what became of it, if it has closed or a decision is in line. */
  async settle(isOpen, signal) {
    if (isOpen && !this.#awaitedId) return this.reopen(); // A listing may miss a task for a moment.
    if (!this.isClosed) this.close("This is no longer open.");
    const fate = await this.#fate(signal);
    if (fate.decision) {
      // Sending a decision again is safe, and is how to learn whether it is the one that won.
      if (this.#sent) await this.#send(this.#sent);
      this.#show(fate);
    } else if (fate.refusal && isOpen) {
      [this.#sent, this.#awaitedId, this.#refusedId] = [null, null, this.#awaitedId];
      this.problem.textContent = `The decision was refused. ${fate.refusal.message}`;
      this.reopen();
    } else if (fate.refusal) {
      this.close(
        `This closed without a decision, and the ${this.item.review ? "change is not kept" : "call did not run"}.`,
      );
      this.isSettled = true;
    }
  }

  #fate(signal) {
    const { task, id } = this.item;
    return get(address("task/decision", { id: task, approval: id, sent: this.#awaitedId }), signal);
  }

  #buttons(mayEdit) {
    const act = guarded(this.problem, (event) => this.#decide(event.currentTarget === approve));
    const approve = button("", act, ".primary");
    const showEditor = (text) => {
      const isEditing = text !== undefined;
      [this.#shown.hidden, this.#editing.hidden] = [isEditing, !isEditing];
      approve.textContent = isEditing ? "Approve edit" : "Approve";
      edit.textContent = isEditing ? "Discard edit" : "Edit";
      this.#editor.value = text ?? "";
      this.#editor.rows = Math.min(20, this.#editor.value.split("\n").length + 1);
    };
    const edit = button("", () => {
      this.#draft.set("edit", this.#editing.hidden ? editable(this.#pairs) : undefined);
      showEditor(this.#draft.get("edit"));
      this.#editor.focus();
    });
    showEditor(this.#draft.get("edit"));
    return h("div.actions", this.#reason, approve, mayEdit && edit, button("Reject", act, ".danger"));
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
    const decision = await this.#send(body);
    this.#sent = body;
    // The fate has the edit that won. It is empty if the worker is slow to answer, and `settle` then asks again.
    const fate = decision && (await this.#fate());
    if (fate?.decision) this.#show(fate);
    else this.#awaitWorker(verdict.id, "Your decision is accepted.");
    this.tellAnswered();
  }

  /** Returns the decision that won, or null while no worker has said. */
  async #send(body) {
    const { kind, decision } = await post(address("task/decide", { id: this.item.task }), body).catch((error) => {
      if (error.kind !== "already_decided") throw error;
      return error;
    });
    this.isLost = kind === "already_decided";
    return decision;
  }

  #awaitWorker(id, ...words) {
    this.#awaitedId = id ?? "unnamed";
    this.closeAsPending(words, " It takes effect when a worker runs, unless another came first.");
  }

  /** Show the call as it was decided. An edit that did not count stays below it, for its writer to copy. */
  #show({ decision, edit_json }) {
    if (edit_json)
      fill(this.#shown, h("p.remark", "The approved edit:"), callView({ name: this.item.tool, arguments: edit_json }));
    this.#shown.hidden = false;
    this.#editing.hidden ||= Boolean(this.#sent) && !this.isLost;
    this.#editing.querySelector("small").textContent = "This edit of yours did not run.";
    this.close(this.isLost && "Your decision did not count. ", decisionWords(decision));
    this.#draft.clear();
    this.isSettled = true;
  }
}
