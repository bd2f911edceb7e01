// Lines that were added and removed: of a git patch, of an `apply_patch` call, or of an edit.

import { button, h } from "./dom.js";
import { count, number } from "./format.js";
import { exact, fileName } from "./text.js";

const KINDS = { "+": "added", "-": "removed", "@": "hunk", "*": "heading", "\\": "hunk" };
const HUNK = /^@@ -(\d+)(?:,\d+)? \+(\d+)/;
const PAGE = 2000;
const MAX_LINE = 5000;

/** The lengths of what two sequences share at their start, and at their end. */
function shared(a, b) {
  const most = Math.min(a.length, b.length);
  let [start, end] = [0, 0];
  while (start < most && a[start] === b[start]) start += 1;
  while (end < most - start && a.at(-1 - end) === b.at(-1 - end)) end += 1;
  return [start, end];
}

function numbered(lines) {
  let [before, after] = [];
  return lines.map((text) => {
    const kind = KINDS[text[0]] ?? "same";
    const hunk = HUNK.exec(text);
    if (hunk) [before, after] = [Number(hunk[1]), Number(hunk[2])];
    const counts = (other) => before !== undefined && (kind === "same" || kind === other);
    return { text, kind, before: counts("removed") ? before++ : null, after: counts("added") ? after++ : null };
  });
}

/** Where as many lines are added as were just removed, each is the other's `twin`. */
function paired(rows) {
  const marks = rows.map(({ kind }) => ({ removed: "-", added: "+" })[kind] ?? " ").join("");
  for (const { 1: removed, 2: added = "", index } of marks.matchAll(/(-+)(\++)?/g)) {
    if (removed.length !== added.length) continue;
    for (let place = index; place < index + removed.length; place += 1) {
      const [old, fresh] = [rows[place], rows[place + removed.length]];
      [old.twin, fresh.twin] = [fresh.text, old.text];
    }
  }
  return rows;
}

/** The CR of a Windows line end gets a quiet mark. Anywhere else in a line, it is shown like any unseen character. */
function content({ text, twin }) {
  if (!text.endsWith("\r")) return markedChange(text, twin);
  return [
    markedChange(text.slice(0, -1), twin?.replace(/\r$/, "")),
    h("span.cr", { title: "This line ends in CRLF." }),
  ];
}

function markedChange(text, twin) {
  if (text.length > MAX_LINE) {
    const rest = button(
      `… ${count(text.length - MAX_LINE, "more character")}`,
      () => rest.replaceWith(h("span", exact(text.slice(MAX_LINE)))),
      ".more",
    );
    return [exact(text.slice(0, MAX_LINE)), rest];
  }
  if (!twin) return exact(text);
  const [own, other] = [text, twin].map((line) => line.slice(1).match(/\w+|[^]/gu) ?? []);
  const [start, end] = shared(own, other);
  const parts = [own.slice(0, start), own.slice(start, own.length - end), own.slice(own.length - end)].map((words) =>
    words.join(""),
  );
  if (!parts[1] || !(parts[0] + parts[2]).trim()) return exact(text);
  return [text[0], exact(parts[0]), h("mark", exact(parts[1])), exact(parts[2])];
}

/** Every line is shown as it is, with its first character, so this also serves an approval. */
export function diffLines(lines, first = 40) {
  const rows = paired(numbered(lines));
  const block = h(rows.some((row) => row.before || row.after) ? "div.patch.numbered" : "div.patch");
  const more = button("", () => draw(PAGE), ".more");
  function draw(many) {
    const from = block.children.length;
    block.append(
      ...rows
        .slice(from, from + many)
        .map((row) =>
          h(`div.${row.kind}`, { "data-before": row.before, "data-after": row.after }, h("code", content(row))),
        ),
    );
    more.textContent = `Show more: ${count(rows.length - block.children.length, "line")} not shown`;
    more.hidden = block.children.length === rows.length;
  }
  draw(rows.length <= first + 10 ? rows.length : first);
  return h("div.folded", block, more);
}

export const linesOf = (text) => text.replace(/\n$/, "").split("\n");

export function replacement(old, fresh) {
  // A last line break is shown, as an empty line, only where the edit adds or removes it.
  const showsBreak = old && fresh && old.endsWith("\n") !== fresh.endsWith("\n");
  const [before, after] = [old, fresh].map((text) => (showsBreak ? text.split("\n") : text ? linesOf(text) : []));
  const [start, end] = shared(before, after);
  const marked = (mark, lines) => lines.map((line) => mark + line);
  return diffLines([
    ...marked(" ", before.slice(0, start)),
    ...marked("-", before.slice(start, before.length - end)),
    ...marked("+", after.slice(start, after.length - end)),
    ...marked(" ", before.slice(before.length - end)),
  ]);
}

/** One file of `/api/task/diff`. */
export function filePatch({ patch, binary, truncated }, first) {
  const start = binary ? -1 : patch.search(/^@@/m);
  const [, oldMode, newMode] = /^old mode 100(\d+)\nnew mode 100(\d+)$/m.exec(patch) ?? [];
  const mode = oldMode && h("p.remark", `The mode changed from ${oldMode} to ${newMode}.`);
  if (start >= 0) return [mode, diffLines(linesOf(patch.slice(start)), first)];
  return (
    mode ||
    h(
      "p.remark",
      truncated ? "Too large to show. Download it from Files." : binary ? "A binary file." : "An empty file.",
    )
  );
}

/** A patch of several files, each under its name. */
export function patchFiles(patch) {
  return patch
    .split(/(?<=\n)(?=diff --git )/)
    .filter(Boolean)
    .map((own) => {
      const names = own.slice("diff --git ".length, own.indexOf("\n"));
      const [, path = names] = /^a\/(.*) b\/\1$/.exec(names) ?? [];
      const [, change] = /\n(new|deleted) file mode /.exec(own.split("\n@@")[0]) ?? [];
      // The patch names a binary file and one that is too large in the same way.
      const isUnread = /\nBinary files .*\n$/.test(own);
      return h(
        "div.call",
        h("p.caption", changeMark({ new: "added", deleted: "removed" }[change] ?? "modified"), " ", fileName(path)),
        isUnread ? h("p.notice", "It is binary or too large, so its content is not shown.") : filePatch({ patch: own }),
      );
    });
}

export const lineCounts = ({ added, removed }) =>
  h(
    "span.line-counts",
    added > 0 && h("span.added", `+${number(added)}`),
    removed > 0 && h("span.removed", `−${number(removed)}`),
  );

const changeMark = (change) =>
  h(`abbr.change.${change}`, { title: change }, { added: "A", removed: "D", modified: "M" }[change]);

/** One line about a changed file. Where room is short, its name goes below its folder. */
export function changeLine(file) {
  const nameAt = file.path.lastIndexOf("/") + 1;
  const path = h(
    "span.path",
    { title: file.path },
    fileName(file.path.slice(0, nameAt)),
    fileName(file.path.slice(nameAt)),
  );
  return [changeMark(file.change), path, lineCounts(file)];
}
