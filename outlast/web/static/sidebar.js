// Beside a task's steps: what it changed, the tasks around it, and what it used.

import { guarded, h, problemLine, refill } from "./dom.js";
import { count, duration, money, number } from "./format.js";
import { icon } from "./icons.js";
import { link, taskLink } from "./links.js";
import { changeLine } from "./patch.js";
import { advice, prose } from "./text.js";

/** A panel that is drawn from one of the feed's values, and hidden while `render` makes nothing of it. */
function panel(feed, name, event, pick, render) {
  const body = h("div");
  const section = h("section", { "aria-label": name, hidden: true }, h("h2", name), body);
  feed.on(event, (value) => {
    refill(body, pick(value), () => render(value));
    section.hidden = !body.hasChildNodes();
  });
  return section;
}

function changes(id, { files, total }) {
  return (
    total > 0 && [
      h(
        "ul.file-list",
        files.map((file) => h("li", h("a", { href: link("review", { id, path: file.path }) }, changeLine(file)))),
      ),
      h("a.button", { href: link("review", { id }) }, `Review ${count(total, "file")}`),
    ]
  );
}

/** `current` is the status of this page's task, which is newer than any listing. */
function relative(current, { id, relation, step, message, kept, reason, task: listed, children }) {
  // A fork has the title of its origin.
  const name = prose(message || (relation !== "fork" && listed?.title) || id);
  const task = id === current.id ? current : listed;
  const facts = [relation === "fork" ? `fork at step ${step}` : relation, task?.agent, task?.state]
    .filter(Boolean)
    .join(" · ");
  return h(
    "li",
    h(
      "div.relative",
      task && icon(task.state),
      h(
        "div",
        id === current.id ? h("b", { "aria-current": "true" }, name) : h("a", { href: taskLink(id), title: id }, name),
        h("small", kept === id && [h("span.badge.completed", "kept"), " "], prose(facts)),
        relation === "fork" && message && h("small", prose(id)),
        reason && h("small.reason", advice(reason, id)),
      ),
    ),
    children.length > 0 &&
      h(
        "ul",
        children.map((child) => relative(current, child)),
      ),
  );
}

function handoffs(id, outline) {
  const row = ({ step, giver, taker }) => [
    h("dt", prose(giver), " → ", prose(taker)),
    h("dd", h("a", { href: taskLink(id, { step }) }, `step ${step}`)),
  ];
  return outline.handoffs.length > 0 && h("dl.figures", outline.handoffs.map(row));
}

function usage({ turns, input_tokens, cached_tokens, output_tokens, seconds, cost, partial_cost }) {
  const rows = {
    Cost: cost !== null ? money(cost) : partial_cost ? `at least ${money(partial_cost)}` : "unknown",
    "Model replies": number(turns),
    "Input tokens": number(input_tokens),
    "of them cached": cached_tokens > 0 && number(cached_tokens),
    "Output tokens": number(output_tokens),
    "Time at work": duration(seconds),
  };
  return h(
    "dl.figures",
    Object.entries(rows).map(([name, value]) => value && [h("dt", name), h("dd", value)]),
  );
}

function jump(feed) {
  const step = h("input", { type: "number", min: 0, required: true, placeholder: "Step", "aria-label": "Step number" });
  const onsubmit = guarded(problemLine(), () => (location.hash = taskLink(feed.id, { step: step.value })));
  const form = h("form.actions.jump", { onsubmit, hidden: true }, step, h("button", "Go to step"));
  feed.on("status", () => (form.hidden = false));
  return form;
}

export function sidebar(feed) {
  const { id } = feed;
  return h(
    "aside",
    panel(
      feed,
      "Changed files",
      "changes",
      ({ files, total }) => [files, total],
      (value) => changes(id, value),
    ),
    panel(
      feed,
      "Related tasks",
      "family",
      (root) => [root, feed.status.state],
      (root) => root.children.length > 0 && h("ul.family", relative(feed.status, root)),
    ),
    panel(
      feed,
      "Handoffs",
      "outline",
      (outline) => outline.handoffs,
      (outline) => handoffs(id, outline),
    ),
    panel(
      feed,
      "Usage",
      "status",
      (status) => status.usage,
      (status) => usage(status.usage),
    ),
    jump(feed),
  );
}
