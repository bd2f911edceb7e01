// One step of a task.

import { address, get, newId, post } from "./api.js";
import { decisionWords } from "./approval.js";
import { callView, showsChange } from "./calls.js";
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

const KINDS = {
  start: "Started",
  resume: "Resumed",
  message: "Message",
  compaction: "Compacted",
  sandbox: "Saved the sandbox",
  usage: "Counted unused replies",
  attempts: "Attempts",
};
const SOURCES = { person: "A person", summary: "Summary so far" };
const OUTCOMES = { refused: "refused", rejected: "rejected", unknown: "outcome unknown" };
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

const picture = ({ media_type, base64 }, alt) =>
  IMAGE.test(media_type) && base64 && h("img", { src: `data:${media_type};base64,${base64}`, alt });

function userMessage({ source, by, text, media }) {
  if (source === "outlast") return remark(text);
  if (source === "project")
    return lazy(["Read from the project: ", fileName(by ?? "")], () => folded("pre", text, { lines: 60 }));
  return h(
    `div.said.${source}`,
    source !== "prompt" && h("b", prose(by ?? SOURCES[source])),
    folded("p.prose", text),
    media.map((file) => picture(file, file.name) || h("p.remark", "With ", fileName(file.name))),
  );
}

function reply({ text, calls, cut_off, rejection }, entry) {
  const views = calls.map(callView);
  views.forEach((view, place) => (view.dataset.call = `${entry.step}.${place}`));
  return [
    text && h("div.reply", markdown(entry.markdown, text)),
    views,
    cut_off && h("p.notice", "The model ran out of output tokens."),
    rejection && h("p.notice", prose(rejection)),
  ];
}

function toolResult({ notices, text, is_error, images }, { call }) {
  const selector = is_error ? "pre.output.error" : "pre.output";
  return [
    notices.map((notice) => h("p.notice", prose(notice))),
    text && (call?.tool === "shell" ? output(selector, text) : folded(selector, text, { lines: RESULT_LINES })),
    images.map((image) => picture(image, "An image that the tool returned")),
  ];
}

const MESSAGES = { user: userMessage, assistant: reply, tool: toolResult };

function decision({ call, edit_json }) {
  return (
    call?.decision &&
    h(
      "div.decision",
      h("p", decisionWords(call.decision)),
      call.decision.approved && edit_json && callView({ name: call.tool, arguments: edit_json }),
    )
  );
}

function spending({ usage, model }) {
  const tokens = usage && usage.input_tokens + usage.output_tokens;
  if (!tokens) return null;
  const title =
    `${model ?? ""} ${usage.input_tokens} in (${usage.cached_tokens} cached), ${usage.output_tokens} out`.trim();
  const amount = count(tokens, "token");
  if (usage.cost == null) return h("span.cost", { title }, amount);
  return h("span.cost", { title }, h("span.tokens", `${amount} · `), `cost ${money(usage.cost)}`);
}

async function changes(id, step) {
  const { files, total, left_out } = await get(address("task/diff", { id, step, limit: FILES_SHOWN }));
  return h(
    "div.changes",
    files.map((file) => lazy(changeLine(file), () => filePatch(file), total <= 3)),
    !total &&
      h("p.remark", left_out ? `Only ${count(left_out, "ignored file")} changed.` : "No file's content changed."),
    h(
      "p.actions",
      total > 0 && h("a", { href: link("review", { id, step }) }, `Review ${count(total, "file")}`),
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
    h(
      "details.options",
      { open: Boolean(check.value().verify) },
      h("summary", "More options"),
      h("div", check.elements),
    ),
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

function heading({ kind, agent, summary, call }, hasCall) {
  if (kind === "model") return prose(agent);
  if (kind === "tool") return h("code", exact(hasCall ? call.tool : summary));
  return kind === "resume" && summary.startsWith("forked") ? "Forked" : (KINDS[kind] ?? kind);
}

/**
 * `before` is the step before, which tells whether files or the agent changed. `call` is the view of the call
 * that this step ran, which moves here from its reply so as to stand above its result.
 */
export function stepItem(id, entry, { before, call, opensChanges }) {
  const problem = problemLine();
  const showWhole = guarded(problem, async () => {
    const [whole] = await get(address("task/log", { id, first: entry.step, limit: 1, markdown: true }));
    const replacement = stepItem(id, whole, { before, call });
    item.replaceWith(replacement);
    replacement.querySelector("a").focus({ preventScroll: true });
  });
  const outcome = OUTCOMES[entry.call?.outcome];
  const forkButton =
    maySteer() &&
    h(
      "button.quiet.fork",
      { type: "button", onclick: () => fork(id, entry.step), "aria-label": "Fork from here", title: "Fork from here" },
      icon("fork"),
    );
  const item = h(
    `li.step.${entry.kind}`,
    { "data-step": entry.step },
    before &&
      before.agent !== entry.agent &&
      h("p.handoff", prose(entry.agent), " takes over from ", prose(before.agent)),
    h(
      "header",
      h("a.number", { href: taskLink(id, { step: entry.step }), "aria-label": `Step ${entry.step}` }, entry.step),
      h("h3", heading(entry, Boolean(call))),
      h("span.facts", outcome && h("span.badge.failed", outcome), spending(entry), time(entry.at)),
      forkButton,
    ),
    h(
      "div.body",
      call,
      entry.call?.child && h("a", { href: taskLink(entry.call.child) }, "Open the sub-agent's task"),
      entry.kind === "attempts" && h("p.remark", prose(entry.summary)),
      decision(entry),
      entry.messages.map((message) => MESSAGES[message.role](message, entry)),
      entry.clipped && button("Show the whole step", showWhole, ".more"),
      before &&
        before.workspace !== entry.workspace &&
        lazy("Changes", () => changes(id, entry.step), opensChanges && !showsChange(entry.call?.tool)),
      problem,
    ),
  );
  return item;
}
