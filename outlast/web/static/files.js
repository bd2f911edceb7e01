// The workspace as of one step: its folders, and one file at a time.

import { address, download, get, request } from "./api.js";
import { button, fill, guarded, h, lazy, problemLine, refill } from "./dom.js";
import { TaskFeed } from "./feed.js";
import { number, size } from "./format.js";
import { newerNotice, taskFrame } from "./frame.js";
import { icon } from "./icons.js";
import { link, replaceAddress, stepIn } from "./links.js";
import { linesOf } from "./patch.js";
import { retry } from "./poll.js";
import { exact, fileName, prose } from "./text.js";

const PAGE = 500;
const MAX_SHOWN_BYTES = 2 ** 20;
const MAX_SHOWN_LINES = 20_000;
const IMAGE = /\.(png|jpe?g|gif|webp)$/i;

function dataAddress(blob) {
  return new Promise((resolve) =>
    Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result) }).readAsDataURL(blob),
  );
}

/** Paths travel percent-encoded as the server gave them, since they need not be UTF-8. */
async function contentOf(at, file) {
  if (file.size > MAX_SHOWN_BYTES) return h("p.empty", "Too large to show here.");
  const blob = await (await request(`${address("task/file", at)}&path=${file.quoted}`)).blob();
  if (IMAGE.test(file.path)) return h("img", { src: await dataAddress(blob), alt: file.path });
  const text = await blob.text();
  if (!text || text.includes("\0")) return h("p.empty", text ? "A binary file." : "An empty file.");
  const lines = linesOf(text);
  if (lines.length > MAX_SHOWN_LINES) return h("p.empty", "Too large to show here.");
  return h(
    "div.patch.source",
    lines.map((line, place) => h("div", { "data-after": place + 1 }, h("code", prose(line)))),
  );
}

class Browser {
  #viewer = h("section.file-card.viewer", { "aria-label": "File" }, h("p.empty", "Choose a file to read or download."));
  #tree = h("nav.side", { "aria-label": "Files" });
  #at;
  #wanted;
  element = h("div.split", this.#tree, this.#viewer);

  /** Resolves to the step that is shown. The folders above the path `wanted` open by themselves. */
  async open(at, wanted) {
    const { step } = await get(address("task/files", { ...at, folder: "", limit: 1 }));
    [this.#at, this.#wanted] = [{ ...at, step }, wanted ?? ""];
    fill(this.#tree, await this.#folder("", ""));
    return step;
  }

  async #folder(path, quoted) {
    const [list, foot, problem] = [h("ul.file-list"), h("div"), problemLine()];
    const load = async () => {
      const { files, total } = await get(
        `${address("task/files", { ...this.#at, offset: list.children.length, limit: PAGE })}&folder=${quoted}`,
      );
      list.append(...files.map((file) => h("li", this.#row(file))));
      const left = total - list.children.length;
      fill(
        foot,
        left > 0 && button(`Show more (${number(left)} left)`, guarded(problem, load), ".more"),
        !total && h("p.remark", "Empty."),
      );
      if (left > 0 && this.#leadsToWanted(path) && !files.some((file) => this.#leadsToWanted(file.path))) await load();
    };
    await load();
    return [list, foot, problem];
  }

  #leadsToWanted(path) {
    return Boolean(this.#wanted) && (!path || `${this.#wanted}/`.startsWith(`${path}/`));
  }

  #row(file) {
    const name = fileName(file.path.split("/").pop());
    if (file.kind === "dir")
      return lazy([icon("folder"), name], () => this.#folder(file.path, file.quoted), this.#leadsToWanted(file.path));
    if (file.kind !== "file")
      return h("span", icon("external"), name, h("small", file.target ? ["→ ", exact(file.target)] : file.kind));
    const onclick = (event) => {
      event.preventDefault();
      this.#view(file, row);
    };
    const row = h("a", { href: link("files", { ...this.#at, path: file.path }), onclick }, icon("file"), name);
    if (file.path === this.#wanted) this.#view(file, row);
    return row;
  }

  #view(file, row) {
    const [body, problem] = [h("div"), problemLine()];
    const save = button(
      [icon("download"), "Download"],
      guarded(problem, () => download("file", this.#at, file.quoted)),
    );
    this.#tree.querySelector("[aria-current]")?.removeAttribute("aria-current");
    row.ariaCurrent = "true";
    replaceAddress(row.href);
    fill(this.#viewer, h("header", fileName(file.path), h("small", size(file.size)), save), problem, body);
    guarded(problem, async () => fill(body, await contentOf(this.#at, file)))();
    this.#viewer.firstChild.scrollIntoView({ block: "nearest" });
  }
}

function stepForm(id, step) {
  const input = h("input", { type: "number", min: 0, required: true, value: step, "aria-label": "Step" });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = withStep(id, input.value);
  };
  return h("form.actions.range", { onsubmit }, "Step", input, h("button", "Show"));
}

/** The same file, at another step. */
const withStep = (id, step) =>
  link("files", { id, step, path: new URLSearchParams(location.hash.split("?")[1]).get("path") });

export function filesPage(query, signal) {
  const id = query.get("id") ?? "";
  const [feed, browser, toolbar, problem] = [new TaskFeed(id, signal), new Browser(), h("div.toolbar"), problemLine()];
  let step;
  const frame = taskFrame(feed, "files");
  const newer = newerNotice(
    feed,
    () => step,
    (latest) => withStep(id, latest),
  );

  retry(
    async () => {
      const asked = stepIn(query, "step");
      step = await browser.open({ id, step: asked }, query.get("path")).catch((error) => {
        if (error.kind === "unknown_step") refill(toolbar, asked, () => stepForm(id, asked));
        throw error;
      });
      const save = button(
        [icon("download"), "Workspace"],
        guarded(problem, () => download("archive", { id, step })),
      );
      fill(
        toolbar,
        h("p.facts.summary", h("b", `Files as of step ${step}`)),
        stepForm(id, step),
        h("div.actions", { role: "group", "aria-label": "Download" }, save),
      );
    },
    signal,
    problem,
  );

  feed.start();
  return [frame, toolbar, problem, newer, browser.element];
}
