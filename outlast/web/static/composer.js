// The message box: it steers a task that runs, and resumes one that has ended, with new limits or another agent.

import { fill, guarded, h, problemLine, submitOnCtrlEnter } from "./dom.js";
import { Draft } from "./drafts.js";
import { hasEnded } from "./feed.js";
import { agentField, limitFields } from "./fields.js";

const LIMIT_REACHED = { turn_limit: "turns", token_limit: "tokens", time_limit: "seconds", cost_limit: "cost" };

const used = (usage, name) =>
  name === "tokens" ? usage.input_tokens + usage.output_tokens : (usage[name] ?? usage.partial_cost);

export function composer(feed) {
  const [draft, problem] = [new Draft("message", feed.id), problemLine()];
  const text = draft.bind("text", h("textarea", { rows: 2, "aria-label": "Message", onkeydown: submitOnCtrlEnter }));
  const [send, limits, agentPlace] = [h("button.primary"), limitFields(draft), h("div")];
  let agent;

  function showAgents() {
    agent ??= agentField(draft, feed.signal, "The same one");
    if (!agentPlace.hasChildNodes()) fill(agentPlace, agent.element);
  }

  const options = h(
    "details.options",
    { ontoggle: showAgents },
    h("summary", "Limits and agent"),
    h("div", limits.element, agentPlace),
  );

  const onsubmit = guarded(problem, async () => {
    const message = text.value;
    if (!hasEnded(feed.status)) {
      await feed.act("say", { text: message, id: draft.messageId(message) });
    } else if (feed.status.state === "completed" && !message.trim() && !agent?.value()) {
      throw new Error("The task has completed. Write what else it should do, or choose another agent.");
    } else {
      await feed.act("resume", {
        message: message || null,
        message_id: draft.messageId(message),
        limits: limits.value(),
        agent: agent?.value(),
      });
      for (const input of Object.values(limits.inputs)) input.value = "";
      options.open = false;
    }
    draft.clear();
    // What was typed while it was on its way is the start of the next message.
    text.value = text.value.startsWith(message) ? text.value.slice(message.length) : text.value;
  });

  const form = h("form.composer", { onsubmit, hidden: true }, text, options, send, problem);

  feed.on("status", (status) => {
    const isOver = hasEnded(status);
    form.hidden = status.question !== null && !text.value; // The question's card takes the answer.
    options.hidden = !isOver;
    send.textContent = isOver ? "Resume" : "Send";
    text.required = !isOver;
    text.placeholder = !isOver
      ? "Tell the agent something"
      : status.state === "completed"
        ? "Ask for more"
        : "Add a message, or resume without one";
  });

  feed.on("outline", (outline) => {
    for (const [name, input] of Object.entries(limits.inputs)) input.placeholder = outline.limits[name] ?? "none";
    const { error, usage } = feed.status;
    const reached = LIMIT_REACHED[error?.kind];
    if (!reached) return;
    options.open = true;
    const [limit, spent] = [outline.limits[reached], used(usage, reached)];
    // Otherwise it was the agent's own limit, which resuming grants again.
    if (limit && spent >= limit) limits.inputs[reached].value ||= Math.ceil((spent + limit) * 1e4) / 1e4;
  });
  return form;
}
