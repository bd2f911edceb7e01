// A tool call as what it is: a command as a command, a patch as a diff, and any other by its arguments.

import { parse } from "./api.js";
import { h } from "./dom.js";
import { diffLines, linesOf, replacement } from "./patch.js";
import { exact, fileName, folded } from "./text.js";

const SHORT_JSON = 80;

const command = (text) => folded("pre.command", text, { show: exact });
const script = (text) => folded("pre.command.script", text, { show: exact });
const patch = (text) => diffLines(linesOf(text.replace(/^\*\*\* Begin Patch\n([^]*)\*\*\* End Patch\n?$/, "$1")));

const edit = (path, old, fresh) => [caption("Edit", path), replacement(old, fresh)];
const write = (path, content) => [caption("Write", path), replacement("", content)];
const read = (path) => caption("Read", path);

/** For each tool, the text arguments that its view needs, and that view. Further arguments are listed below it. */
const VIEWS = new Map([
  ["shell", [["command"], command]],
  ["apply_patch", [["patch"], patch]],
  ["edit_file", [["path", "old", "new"], edit]],
  ["write_file", [["path", "content"], write]],
  ["read_file", [["path"], read]],
  // The tools of Codex and of Claude Code.
  ["exec_command", [["cmd"], command]],
  ["exec", [["input"], script]],
  ["Bash", [["command"], command]],
  ["Edit", [["file_path", "old_string", "new_string"], edit]],
  ["Write", [["file_path", "content"], write]],
  ["Read", [["file_path"], read]],
  // Outlast's own calls.
  ["review", [["changed_by"], (step) => h("p.remark", "Changed by ", h("code", exact(step)))]],
  ["ask_user", [["question"], (question) => folded("p.prose", question, { show: exact })]],
  [
    "delegate",
    [
      ["agent", "task"],
      (agent, task) => [caption("Delegate to", agent), folded("p.prose", task, { show: exact, lines: 4 })],
    ],
  ],
  [
    "handoff",
    [
      ["agent", "note"],
      (agent, note) => [caption("Hand off to", agent), folded("p.prose", note, { show: exact, lines: 4 })],
    ],
  ],
]);

const caption = (verb, name) => h("p.caption", h("b", verb), " ", fileName(name));

const viewOf = (tool) => VIEWS.get(tool)?.[1];

export const showsChange = (tool) => [patch, edit, write].includes(viewOf(tool));

/** Codex wraps its commands in JavaScript. */
export const runsScript = (tool) => viewOf(tool) === script;

/** An output with no tool is that of a code block, or of `verify`. */
export const runsCommands = (tool) => !tool || viewOf(tool) === command || runsScript(tool);

/** From `[name, JSON text]` pairs. Text is shown as the tool will get it. */
function argumentList(pairs) {
  const rows = pairs.map(([name, json]) => {
    const isText = json.startsWith('"') && json !== '""';
    return [
      h("dt", exact(name), !isText && h("small", "JSON")),
      h("dd", folded("pre", isText ? JSON.parse(json) : json, { show: exact })),
    ];
  });
  return pairs.length > 0 && h("dl.arguments", rows);
}

/** The view of a tool that has one, if these arguments fit it. */
function toolView(tool, pairs) {
  const [names, view] = VIEWS.get(tool) ?? [];
  const texts = names?.map((wanted) => pairs.find(([name, json]) => name === wanted && json.startsWith('"')));
  if (!texts?.every(Boolean)) return null;
  const others = pairs.filter(([name, json]) => !names.includes(name) && json !== "null");
  return [view(...texts.map(([, json]) => JSON.parse(json))), argumentList(others)];
}

export const argumentsView = (tool, pairs) =>
  toolView(tool, pairs) ?? (argumentList(pairs) || h("p.muted", "No arguments."));

function asJson(value) {
  const line = JSON.stringify(value);
  return line.length <= SHORT_JSON ? line : JSON.stringify(value, null, 2);
}

function pairsOf(text) {
  try {
    const parsed = parse(text);
    return parsed?.constructor === Object ? Object.entries(parsed).map(([name, value]) => [name, asJson(value)]) : null;
  } catch {
    return null;
  }
}

/** A call as the model wrote it. Its arguments may be anything: a patch comes as bare text, and JSON may be broken. */
export function callView({ name, arguments: text }) {
  const pairs = pairsOf(text) ?? (name === "apply_patch" ? [["patch", JSON.stringify(text)]] : null);
  const general = () => [
    h("p.caption.tool-name", h("b", exact(name))),
    pairs ? argumentList(pairs) : folded("pre", text, { show: exact }),
  ];
  return h("div.call", { "data-tool": name }, (pairs && toolView(name, pairs)) ?? general());
}
