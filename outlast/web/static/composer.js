// The message box: it steers a task that runs, and resumes one that has ended, with new limits or another agent.

import { button, fill, guarded, h, problemLine, submitOnCtrlEnter } from "./dom.js";
import { Draft } from "./drafts.js";
import { hasEnded } from "./feed.js";
import { agentField, limitFields } from "./fields.js";

export function composer(feed) {
  const [draft, problem] = [new Draft("message", feed.id), problemLine()];
  const text = draft.bind("text", h("textarea", { rows: 2, "aria-label": "Message", onkeydown: submitOnCtrlEnter }));
  const [send, limits, agentPlace] = [h("button.primary"), limitFields(draft), h("div")];
  let agent;

  function showAgents() {
    if (!options.open || agent) return;
    agent = agentField(draft, feed.signal, "The same one");
    fill(agentPlace, agent.element);
  }

  // What was chosen before a reload applies to the next resume, so it is shown.
  const options = h(
    "details.options",
    { ontoggle: showAgents, open: Boolean(draft.get("agent") || limits.value()) },
    h("summary", "Limits and agent"),
    h("div", limits.element, agentPlace),
  );

  /** A handler that gives `act` the message, and then empties the box. */
  const sending = (act) =>
    guarded(problem, async () => {
      const message = text.value;
      await act(message);
      draft.clear();
      // What was typed while it was on its way is the start of the next message.
      text.value = text.value.startsWith(message) ? text.value.slice(message.length) : text.value;
      draft.set("text", text.value);
    });

  // A question has its own card. One that opens while a person types here must not take their message.
  const say = (message, interrupt) =>
    feed.act("say", { text: message, id: draft.messageId(`${interrupt} ${message}`), answers: false, interrupt });

  async function resume(message) {
    if (feed.status.state === "completed" && !message.trim() && !agent?.value())
      throw new Error("The task has completed. Write what else it should do, or choose another agent.");
    await feed.act("resume", {
      message: message || null,
      message_id: draft.messageId(`false ${message}`),
      limits: limits.value(),
      agent: agent?.value(),
    });
    for (const input of Object.values(limits.inputs)) input.value = "";
    agent?.reset();
    options.open = false;
  }

  const onsubmit = sending((message) => (hasEnded(feed.status) ? resume(message) : say(message, false)));
  const interrupt = button(
    "Interrupt",
    sending((message) => say(message, true)),
  );
  interrupt.title = "Stop the reply or command under way. The agent then reads your message, or waits for one.";
  const form = h(
    "form.composer",
    { onsubmit, hidden: true },
    text,
    options,
    h("div.actions", interrupt, send),
    problem,
  );

  feed.on("status", (status) => {
    const isOver = hasEnded(status);
    // The card of the task's own question takes the place of this box. That of a sub-agent's does not.
    form.hidden = status.question?.task === feed.id && !text.value && document.activeElement !== text;
    options.hidden = limits.element.disabled = !isOver;
    interrupt.hidden = status.state !== "running";
    send.textContent = isOver ? "Resume" : "Send";
    text.required = !isOver;
    text.placeholder = !isOver
      ? "Tell the agent something"
      : status.state === "completed"
        ? "Ask for more"
        : "Add a message, or resume without one";
  });

  feed.on("outline", (outline) => {
    for (const [name, input] of Object.entries(limits.inputs)) {
      input.placeholder = outline.limits[name] ?? "none";
      if (!outline.higher_limits[name] || !hasEnded(feed.status)) continue;
      input.value ||= outline.higher_limits[name];
      options.open = true;
    }
  });
  return form;
}
