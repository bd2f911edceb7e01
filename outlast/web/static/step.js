// One step of a task. Its text comes from the server's description, from which `outlast log` is drawn too.

import { address, get, newId, post } from "./api.js";
import { decisionWords } from "./approval.js";
import { callView, runsCommands, runsScript, showsChange } from "./calls.js";
import { button, dialog, field, guarded, h, lazy, problemLine } from "./dom.js";
import { Draft } from "./drafts.js";
import { agentField, checkFields } from "./fields.js";
import { count, money, time } from "./format.js";
import { icon } from "./icons.js";
import { link, taskLink } from "./links.js";
import { markdown } from "./markdown.js";
import { changeLine, filePatch } from "./patch.js";
import { maySteer } from "./session.js";
import { exact, fileName, folded, output, prose } from "./text.js";

// An action is recorded when it is sent, so these say nothing of its effect.
const ACTIONS = {
  start: "Started",
  fork: "Forked",
  resume: "Resumed",
  message: "Message sent",
  interrupt: "Interrupt sent",
  answer: "Answer sent",
  pause: "Paused",
  cancel: "Cancelled",
  approve: "Approval sent",
  reject: "Rejection sent",
};
const IMAGE = /^image\/(png|jpeg|gif|webp)$/;
const FILES_SHOWN = 10;
const RESULT_LINES = 6;

/** What Outlast told the model. Its first line says what it is about. */
function remark(text) {
  const [, first, rest] = /^(.{0,200})\n([^]+)/.exec(text.trim()) ?? [];
  return rest
    ? lazy(prose(first), () => folded("pre", rest, { lines: 60 }))
    : folded("p.prose.remark", text, { lines: 3 });
}

function attachment({ name, media_type, base64 }) {
  if (!IMAGE.test(media_type) || !base64) return h("p.remark", "With ", name ? fileName(name) : "an image");
  return h("img", { src: `data:${media_type};base64,${base64}`, alt: name ?? "An image that the tool returned" });
}

const said = (kind, who, text) => h(`div.said.${kind}`, who && h("b", prose(who)), folded("p.prose", text));

/** How each kind of part is drawn. */
const PARTS = {
  prompt: ({ text }) => said("prompt", null, text),
  person: ({ name, text }) => said("person", name ?? "A person", text),
  summary: ({ text }) => said("summary", "Summary so far", text),
  project: ({ name, text }) =>
    lazy(["Read from the project: ", fileName(name ?? "")], () => folded("pre", text, { lines: 60 })),
  outlast: ({ text }) => remark(text),
  notice: ({ text }) => h("p.notice.prose", prose(text)),
  reply: ({ text, markdown: tree }) => h("div.reply", markdown(tree, text)),
  call: ({ name, text }) => callView({ name, arguments: text }),
  output({ name, text, is_error }) {
    const selector = is_error ? "pre.output.error" : "pre.output";
    return runsCommands(name) ? output(selector, text) : folded(selector, text, { lines: RESULT_LINES });
  },
};

function drawPart(part, entry, calls) {
  // A harness's output is named after the harness, and only its call tells which tool printed it.
  const name = calls.get(part.call_id)?.dataset.tool ?? part.name;
  const view = (part.text.trim() || part.kind === "call") && PARTS[part.kind]({ ...part, name });
  if (part.kind === "call" && entry.kind === "model") {
    const made = entry.description.parts.filter(({ kind }) => kind === "call");
    Object.assign(view.dataset, { call: `${entry.step}.${made.indexOf(part)}`, callId: part.call_id });
  }
  return [view, part.media.map(attachment)];
}

function decision({ call, edit_json }) {
  return (
    call?.decision &&
    h(
      "div.decision",
      h("p", decisionWords(call.decision)),
      edit_json &&
        call.outcome !== "refused" && [
          h("p.remark", "It ran with:"),
          callView({ name: call.tool, arguments: edit_json }),
        ],
    )
  );
}

export const actionLines = (actions) =>
  actions.map(({ kind, by, verified, at }) =>
    h(
      "li",
      `${ACTIONS[kind] ?? kind} by `,
      h("b", prose(by)),
      !verified && h("span", { title: "No token vouches for this name." }, " (claimed)"),
      " at ",
      time(at),
    ),
  );

function spending({ usage, model }) {
  const tokens = usage && usage.input_tokens + usage.output_tokens;
  if (!tokens) return null;
  const title =
    `${model ?? ""} ${usage.input_tokens} in (${usage.cached_tokens} cached), ${usage.output_tokens} out`.trim();
  const amount = count(tokens, "token");
  if (usage.cost == null) return h("span.cost", { title }, amount);
  return h("span.cost", { title }, h("span.tokens", `${amount} · `), money(usage.cost));
}

async function changes(id, step) {
  const { files, total } = await get(address("task/diff", { id, step, limit: FILES_SHOWN }));
  return h(
    "div.changes",
    files.map((file) => lazy(changeLine(file), () => filePatch(file), total <= 3)),
    h(
      "p.actions",
      h("a", { href: link("review", { id, step }) }, `Review ${count(total, "file")}`),
      h("a", { href: link("files", { id, step }) }, "Browse the files of this step"),
    ),
  );
}

function fork(id, step) {
  const [draft, forkId] = [new Draft("fork", id, step), newId("task")];
  const say = draft.bind("say", h("textarea", { rows: 3 }));
  const check = checkFields(draft);
  let agent;
  const fields = (signal) => [
    h("p.muted", "A new task starts from this step's conversation and files. This one stays as it is."),
    field("Message", say, "Optional."),
    (agent = agentField(draft, signal, "The one at work then")).element,
    h("details.options", { open: check.isFilled() }, h("summary", "More options"), h("div", check.elements)),
  ];
  dialog(`Fork from step ${step}`, fields, "Fork", async () => {
    await post(address("task/fork", { id }), {
      step,
      id: forkId,
      say: say.value || null,
      agent: agent.value(),
      ...check.value(),
    });
    draft.clear();
    location.hash = taskLink(forkId);
  });
}

/**
 * The title of a call's step repeats the start of the call, which is needless where the whole call is shown.
 * A script's title stays, because it names the commands that are hard to find in the script.
 */
function heading({ kind, description: { title } }, calls) {
  const tools = [...new Set([...calls.values()].map((call) => call.dataset.tool))];
  if (kind !== "tool") return h(kind === "model" ? "h3" : "h3.sentence", { title }, prose(title));
  return h("h3", { title }, h("code", exact(tools.length && !tools.some(runsScript) ? tools.join(", ") : title)));
}

/**
 * `before` is the step before, which tells whether the agent changed. `calls` has the views of the calls that this
 * step ran, by their ids. Each moves here from its reply, so as to stand above its result.
 */
export function stepItem(id, entry, { before, calls, opensChanges }) {
  const problem = problemLine();
  const showWhole = guarded(problem, async () => {
    const [whole] = await get(address("task/log", { id, first: entry.step, limit: 1, described: true }));
    const replacement = stepItem(id, whole, { before, calls });
    item.replaceWith(replacement);
    replacement.querySelector("a").focus({ preventScroll: true });
  });
  const { outcome, parts } = entry.description;
  const forkButton =
    maySteer() &&
    h(
      "button.quiet.fork",
      { type: "button", onclick: () => fork(id, entry.step), "aria-label": "Fork from here", title: "Fork from here" },
      icon("fork"),
    );
  const [firstCall] = calls.values();
  const laterCall = ({ call_id }) => calls.get(call_id) !== firstCall && calls.get(call_id);
  const links = [
    entry.call?.child && h("a", { href: taskLink(entry.call.child) }, "Open the sub-agent's task"),
    entry.kept && h("a", { href: taskLink(entry.kept) }, "Open the attempt that was kept"),
    outcome === "merge conflict" && h("a", { href: link("review", { id, step: entry.step }) }, "Show the conflict"),
  ].filter(Boolean);
  const item = h(
    `li.step.${entry.kind}`,
    { "data-step": entry.step },
    before &&
      before.agent !== entry.agent &&
      h("p.handoff", prose(entry.agent), " takes over from ", prose(before.agent)),
    h(
      "header",
      h("a.number", { href: taskLink(id, { step: entry.step }), "aria-label": `Step ${entry.step}` }, entry.step),
      heading(entry, calls),
      h(
        "span.facts",
        outcome && h(`span.badge.${outcome === "interrupted" ? "paused" : "failed"}`, outcome),
        spending(entry),
        time(entry.at),
      ),
      forkButton,
    ),
    h(
      "div.body",
      firstCall,
      decision(entry),
      parts.map((part) => [laterCall(part), drawPart(part, entry, calls)]),
      links.length > 0 && h("p.actions.links", links),
      entry.clipped && button("Show the whole step", showWhole, ".more"),
      entry.files_changed &&
        lazy("Changes", () => changes(id, entry.step), opensChanges && !showsChange(entry.call?.tool)),
      problem,
    ),
    h("ul.acted", actionLines(entry.actions)),
  );
  return item;
}
