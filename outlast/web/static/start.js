// The form that starts a task.

import { address, newId, upload } from "./api.js";
import { Attachments } from "./attachments.js";
import { button, field, fill, guarded, h, problemLine, submitOnCtrlEnter } from "./dom.js";
import { Draft } from "./drafts.js";
import { agentField, checkFields, limitFields } from "./fields.js";
import { size } from "./format.js";
import { taskLink } from "./links.js";
import { maySteer } from "./session.js";

/** While a form is being sent: its `element`, and a promise of how that `ends`. It outlasts the form's page. */
let sending = null;

function labelsOf(text) {
  const pairs = text
    .split(",")
    .filter((label) => label.trim())
    .map((label) => {
      const [, key, value] = /^([^=]+)=(.*)$/.exec(label.trim()) ?? [];
      if (!key) throw new Error(`The label “${label.trim()}” is not of the form key=value.`);
      return [key.trim(), value.trim()];
    });
  const twice = pairs.find(([key], place) => pairs.findIndex(([other]) => other === key) < place);
  if (twice) throw new Error(`The label “${twice[0]}” is given twice. A task has one value for each key.`);
  return pairs.length ? Object.fromEntries(pairs) : null;
}

/** Shows an upload, with a way to stop it. */
async function send(form, place) {
  const [bar, words, stop] = [
    h("progress", { "aria-label": "Upload" }),
    h("span.muted", "Sending…"),
    new AbortController(),
  ];
  const stopButton = button("Stop", () => stop.abort(), ".quiet");
  function onProgress(sent, total) {
    const isSent = sent === total;
    words.textContent = isSent ? "Starting the task…" : `${size(sent)} of ${size(total)} sent`;
    stopButton.hidden = isSent;
    if (isSent) bar.removeAttribute("value");
    else bar.value = sent / total;
  }
  fill(place, bar, words, stopButton);
  try {
    return await upload(address("tasks"), form, onProgress, stop.signal);
  } finally {
    fill(place);
  }
}

export function startPage(_, signal) {
  document.title = "New task · Outlast";
  if (!maySteer()) return h("p.empty", "Your token may not start tasks.");
  const place = h("div", sending?.element ?? startForm(signal));
  // Someone who comes back sees their form still being sent, and then its task, or the form with the reason.
  sending?.ends.then((id) => {
    if (signal.aborted) return;
    if (id) location.hash = taskLink(id);
    else fill(place, startForm(signal));
  });
  return h("div.narrow", h("div.title", h("h1", "New task")), place);
}

function startForm(signal) {
  const draft = new Draft("start");
  const [problem, taken, progress] = [problemLine(), h("div"), h("div.upload")];
  problem.textContent = draft.get("failure") ?? "";
  const prompt = draft.bind(
    "prompt",
    h("textarea", {
      rows: 6,
      required: true,
      autofocus: true,
      placeholder: "What should be done?",
      onkeydown: submitOnCtrlEnter,
    }),
  );
  const [id, labels] = ["id", "labels"].map((name) =>
    draft.bind(name, h("input", { spellcheck: "false", autocapitalize: "off" })),
  );
  const [attachments, agent, check, limits] = [
    new Attachments(draft, signal),
    agentField(draft, signal),
    checkFields(draft),
    limitFields(draft),
  ];

  // Chosen here and kept in the draft, so that sending the form again after a lost answer starts nothing twice.
  function chooseId(chosen = newId("task")) {
    draft.set("chosenId", (id.placeholder = chosen));
  }
  chooseId(draft.get("chosenId"));

  function showTaken(existing) {
    const startAnother = button("Start this as a new task", () => {
      draft.set("id", (id.value = ""));
      chooseId();
      form.requestSubmit();
    });
    const words = id.value.trim()
      ? "A task with this id exists already, and differs from this form."
      : "An earlier send of this form did start a task, and the form has changed since.";
    fill(
      taken,
      h(
        "div.notice",
        { role: "alert" },
        h("p", words, " Nothing new was started."),
        h("div.actions", h("a.button", { href: taskLink(existing) }, "Open that task"), startAnother),
      ),
    );
  }

  /** Returns the id of the task, if one was started. */
  async function start() {
    const fields = {
      prompt: prompt.value,
      agent: agent.value(),
      id: id.value.trim() || id.placeholder,
      ...check.value(),
      limits: limits.value(),
      labels: labelsOf(labels.value),
    };
    if (fields.attempts > 1 && !fields.verify && !agent.hasVerify())
      throw new Error("Several attempts need a verify command, to tell which one passes.");
    const body = new FormData();
    for (const [name, value] of Object.entries(fields))
      if (value) body.set(name, typeof value === "string" ? value : JSON.stringify(value));
    await attachments.addTo(body);
    fill(taken);
    try {
      await send(body, progress);
    } catch (error) {
      if (error.kind === "task_exists") return showTaken(fields.id);
      if (!error.kind && error.name !== "AbortError") await attachments.checkUnchanged();
      throw error;
    }
    draft.clear();
    attachments.clear();
    return fields.id;
  }

  const onsubmit = guarded(problem, async () => {
    // What is typed or attached from now on would not be part of the task.
    const controls = [...form.children].slice(0, -1);
    for (const control of controls) control.inert = true;
    draft.set("failure", undefined);
    const started = start().finally(() => {
      sending = null;
      for (const control of controls) control.inert = false;
    });
    const keepFailure = (error) => {
      if (signal.aborted && error.name !== "AbortError")
        draft.set("failure", `The task was not started. ${error.message}`);
    };
    sending = { element: form, ends: started.catch(keepFailure) };
    const id = await started;
    if (id && !signal.aborted) location.hash = taskLink(id);
  });

  const hasOptions = Boolean(id.value || check.isFilled() || labels.value || limits.value());
  const form = h(
    "form.card",
    { onsubmit },
    field("Prompt", prompt),
    attachments.element,
    agent.element,
    h(
      "details.options",
      { open: hasOptions },
      h("summary", "More options"),
      h(
        "div",
        check.elements,
        field("Labels", labels, "Such as team=web, release=4.2"),
        field("Task id", id),
        limits.element,
      ),
    ),
    problem,
    taken,
    h("div.actions", h("button.primary", "Start task"), progress),
  );
  return form;
}
