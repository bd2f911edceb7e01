// The whole change, or that of a range of steps, at full width.

import { address, download, get } from "./api.js";
import { button, fill, guarded, h, problemLine, refill } from "./dom.js";
import { TaskFeed } from "./feed.js";
import { count } from "./format.js";
import { newerNotice, taskFrame } from "./frame.js";
import { icon } from "./icons.js";
import { link, replaceAddress, stepIn } from "./links.js";
import { changeLine, filePatch, lineCounts } from "./patch.js";
import { retry } from "./poll.js";
import { fileName, shellWord } from "./text.js";

const ALL_FILES = 100_000;
const LINES_UNFOLDED = 400;

function rangeForm({ id, since, step, all }, isWhole) {
  const input = (value, label) => h("input", { type: "number", min: 0, required: true, value, "aria-label": label });
  const [from, to] = [input(since, "From step"), input(step, "To step")];
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = link("review", { id, since: from.value, step: to.value, all });
  };
  return h(
    "form.actions.range",
    { onsubmit },
    "From step",
    from,
    "to",
    to,
    h("button", "Show"),
    !isWhole && h("a", { href: link("review", { id, all }) }, "Whole task"),
  );
}

/**
 * A patch applies in one place, so each attached folder has its own, and the files outside them another.
 * None has ignored files: a person's folder has its own of those, over which git would refuse to write.
 */
function patchesOf({ files, folders }) {
  const groups = Map.groupBy(files, ({ path }) => folders.find((folder) => path.startsWith(`${folder}/`)) ?? ".");
  return [...folders, "."]
    .filter((folder) => groups.has(folder))
    .map((folder) => ({ folder, files: groups.get(folder) }));
}

function patchLabel({ folder }, patches) {
  if (folder === ".") return patches.length > 1 ? "Patch of the other files" : "Patch";
  return patches.length > 1 ? `Patch of ${folder}/` : "Patch";
}

function downloads(range, hasFiles, patches, problem) {
  const offer = (label, work) => button([icon("download"), label], guarded(problem, work));
  const offerPatch = (patch) =>
    offer(patchLabel(patch, patches), () => {
      const tooLarge = patch.files.find((file) => file.truncated);
      if (tooLarge) throw new Error(`${tooLarge.path} is too large for a patch. Download the changed files instead.`);
      return download("patch", { ...range, all: false, folder: patches.length > 1 && patch.folder });
    });
  return h(
    "div.actions",
    { role: "group", "aria-label": "Download" },
    patches.map(offerPatch),
    hasFiles && offer("Changed files", () => download("archive", { ...range, changed: true })),
    offer("Workspace", () => download("archive", { id: range.id, step: range.step })),
  );
}

/** A card for each file. Its patch is fetched when it comes near the window, so no number of files is too many. */
function fileCards(range, files, signal) {
  const places = new Map();
  const observer = new IntersectionObserver(
    (seen) => {
      for (const { target } of seen.filter(({ isIntersecting }) => isIntersecting)) {
        const problem = target.appendChild(problemLine());
        observer.unobserve(target);
        retry(
          async (signal) => {
            const page = await get(address("task/diff", { ...range, offset: places.get(target), limit: 1 }), signal);
            fill(target, filePatch(page.files[0], LINES_UNFOLDED)).style.minHeight = "";
          },
          signal,
          problem,
        );
      }
    },
    { rootMargin: "1000px" },
  );
  signal.addEventListener("abort", () => observer.disconnect());

  return files.map((file, place) => {
    const body = h("div");
    const height = Math.min(file.added + file.removed + 2, LINES_UNFOLDED) * 1.3;
    body.style.minHeight = `${height}rem`;
    places.set(body, place);
    observer.observe(body);
    const view =
      file.change !== "removed" &&
      h(
        "a",
        { href: link("files", { id: range.id, step: range.step, path: file.path }), "aria-label": `View ${file.path}` },
        "View",
      );
    const details = h("details", { open: true }, h("summary", changeLine(file)), body);
    const card = h("section.file-card", { "data-place": file.path }, details, view);
    card.style.containIntrinsicHeight = `auto ${height + 2.5}rem`;
    return card;
  });
}

function howToApply(id, patches) {
  const command = h("code", `outlast apply ${id.startsWith("-") ? "-- " : ""}${shellWord(id)} FOLDER`);
  const line = (patch) =>
    h(
      "p.remark",
      `“${patchLabel(patch, patches)}” applies in the folder that stands for `,
      fileName(patch.folder === "." ? "/workspace/" : `/workspace/${patch.folder}/`),
      " with ",
      h("code", `git --work-tree=. apply${patch.folder === "." ? "" : " -p2"} FILE`),
      ".",
    );
  return h(
    "details",
    h("summary", "Apply it to your own files"),
    h("p.remark", "To merge the whole change into your own folder, run ", command, "."),
    patches.map(line),
  );
}

function fileBrowser(range, files, patches, query, signal) {
  const cards = fileCards(range, files, signal);
  const reveal = (place) => {
    cards[place].firstChild.open = true;
    cards[place].scrollIntoView();
    cards[place].querySelector("summary").focus({ preventScroll: true });
  };
  const rows = files.map((file, place) => {
    const href = link("review", { ...Object.fromEntries(query), path: file.path });
    const onclick = (event) => {
      event.preventDefault();
      replaceAddress(href);
      reveal(place);
    };
    return h("li", h("a", { href, onclick }, changeLine(file)));
  });
  const oninput = ({ target }) =>
    files.forEach(
      ({ path }, place) =>
        (rows[place].hidden = cards[place].hidden = !path.toLowerCase().includes(target.value.toLowerCase())),
    );
  const wanted = files.findIndex(({ path }) => path === query.get("path"));
  if (wanted >= 0) requestAnimationFrame(() => reveal(wanted));
  return h(
    "div.split",
    h(
      "nav.side",
      { "aria-label": "Changed files" },
      h("input", { type: "search", placeholder: "Filter files", "aria-label": "Filter files", oninput }),
      h("ul.file-list", rows),
    ),
    h(
      "div.file-cards",
      howToApply(range.id, patches),
      range.all && h("p.remark", "A patch leaves out the ignored files. “Changed files” has them."),
      cards,
    ),
  );
}

function summary({ id, all }, query, { files, total, left_out }) {
  const sum = (name) => files.reduce((sum, file) => sum + file[name], 0);
  const toggle = (text) => h("a", { href: link("review", { ...Object.fromEntries(query), id, all: !all }) }, text);
  return h(
    "p.facts.summary",
    h("b", `${count(total, "file")} changed`),
    lineCounts({ added: sum("added"), removed: sum("removed") }),
    all ? toggle("Hide ignored files") : left_out > 0 && toggle(`Show ${count(left_out, "ignored file")}`),
  );
}

export function reviewPage(query, signal) {
  const asked = {
    id: query.get("id") ?? "",
    since: stepIn(query, "since"),
    step: stepIn(query, "step"),
    all: query.get("all") === "true",
  };
  const isWhole = asked.since === null && asked.step === null;
  const [feed, problem, downloadProblem] = [new TaskFeed(asked.id, signal), problemLine(), problemLine()];
  const [toolbar, content] = [h("div.toolbar"), h("div")];
  let range;
  const frame = taskFrame(feed, "review");
  const newer = newerNotice(
    feed,
    () => range?.step,
    (step) => link("review", { ...asked, since: range?.since, step }),
  );

  retry(
    async (signal) => {
      const url = address("task/diff", { ...asked, patches: false, limit: ALL_FILES });
      const changes = await get(url, signal).catch((error) => {
        if (["unknown_step", "bad_input"].includes(error.kind)) refill(toolbar, asked, () => rangeForm(asked, false));
        throw error;
      });
      // Named by its steps from here on, so that the patches and the downloads are of the very same change.
      range = { ...asked, since: changes.since, step: changes.step };
      const withoutIgnored = address("task/diff", { ...range, all: false, patches: false, limit: ALL_FILES });
      const patches = patchesOf(asked.all ? await get(withoutIgnored, signal) : changes);
      fill(
        toolbar,
        summary(range, query, changes),
        rangeForm(range, isWhole),
        downloads(range, changes.total > 0, patches, downloadProblem),
      );
      fill(
        content,
        changes.total
          ? fileBrowser(range, changes.files, patches, query, feed.signal)
          : h("p.empty", "No files changed in these steps."),
      );
    },
    signal,
    problem,
  );

  feed.start();
  return [frame, toolbar, problem, downloadProblem, newer, content];
}
