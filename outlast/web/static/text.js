// Showing text that nobody vouches for.

import { button, fill, h, withCode } from "./dom.js";
import { count } from "./format.js";

// All that draws nothing, looks like a plain space, or reorders its neighbours.
const UNSEEN = /(?![\n\t ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/gu;
// In prose, only what reorders or controls: emoji and several scripts need their joiners.
const DISRUPTIVE = /(?![\n\t\r])[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;
const CHARACTERS_A_LINE = 120;
const PAGE = 200_000;

const hex = (number) => number.toString(16).toUpperCase().padStart(4, "0");

function marked(text, pattern) {
  const parts = [];
  let done = 0;
  for (const { 0: character, index } of text.matchAll(pattern)) {
    parts.push(text.slice(done, index), h("span.unseen", `U+${hex(character.codePointAt(0))}`));
    done = index + character.length;
  }
  return [...parts, text.slice(done)];
}

export const exact = (text) => marked(text, UNSEEN);

export const prose = (text) => marked(text, DISRUPTIVE);

/** One word of a shell command. */
export const shellWord = (text) => (/^[\w./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** One of Outlast's own messages about a task. Where it advises a command, that gets the task's id. */
export const advice = (text, id) =>
  withCode(text.replaceAll("`outlast resume ID", () => `\`outlast resume ${shellWord(id)}`), prose);

export const fileName = (path) => h("code", exact(path.replaceAll("\n", "\\n")));

/** Output without its colours, and with only the last drawing of a line that was redrawn, as a progress bar is. */
export const asInTerminal = (text) =>
  text
    .replace(ESCAPES, "")
    .split("\n")
    .map((line) => line.split("\r").findLast(Boolean) ?? "")
    .join("\n");

/** The same JSON, with every unseen character as an escape. */
export const escapeUnseen = (json) =>
  json.replace(UNSEEN, (character) =>
    character
      .split("")
      .map((unit) => `\\u${hex(unit.charCodeAt(0))}`)
      .join(""),
  );

/** How much of a text fits in about so many lines. All of it, if folding would hide only a little. */
function foldAt(text, lines) {
  const upTo = (lines) =>
    text
      .slice(0, lines * CHARACTERS_A_LINE)
      .split("\n", lines)
      .join("\n").length;
  return upTo(lines + 4) === text.length ? text.length : upTo(lines);
}

function amount(text) {
  const lines = text.trim().split("\n").length;
  return text.length / lines > CHARACTERS_A_LINE ? count(text.length, "character") : count(lines, "line");
}

/** Text of any length: its first `lines`, and the rest on request, a page at a time. */
export function folded(selector, text, { show = prose, lines = 12 } = {}) {
  const [block, first] = [h(selector), foldAt(text, lines)];
  let end;
  const more = button("", () => draw(end < text.length ? end + PAGE : first), ".more");
  function draw(wanted) {
    const isShrinking = wanted < end;
    end = Math.min(text.length, wanted + (text.codePointAt(wanted - 1) > 0xffff));
    fill(block, show(text.slice(0, end)));
    more.textContent = end < text.length ? `Show more: ${amount(text.slice(end))} not shown` : "Show less";
    if (isShrinking) more.scrollIntoView({ block: "nearest" });
  }
  draw(first);
  return h("div.folded", block, end < text.length && more);
}

/** A command's output, of which the end says most: its last lines, and those before them on request. */
export function output(selector, raw, lines = 10) {
  const all = asInTerminal(raw).trimEnd().split("\n");
  const whole = () => folded(selector, all.join("\n"), { lines: 1000 });
  if (all.length <= lines + 4) return folded(selector, all.join("\n"), { lines: lines + 4 });
  const earlier = button(
    `Show ${count(all.length - lines, "earlier line")}`,
    () => {
      fill(box, whole()).focus({ preventScroll: true });
    },
    ".more",
  );
  const box = h("div.folded", { tabindex: -1 }, earlier, folded(selector, all.slice(-lines).join("\n"), { lines }));
  return box;
}
