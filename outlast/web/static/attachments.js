// Files and folders for a new task, picked or dropped.

import { button, fill, guarded, h, lazy, problemLine } from "./dom.js";
import { addFiles, dropped, firstUnreadable, include, picked, sift } from "./folders.js";
import { count, size } from "./format.js";
import { icon } from "./icons.js";
import { about } from "./session.js";
import { fileName, prose } from "./text.js";

const NAMES_SHOWN = 4;

/** Kept here, they outlast the page that shows them. */
let attached = [];
let redraw;

const bytesOf = (files) => files.reduce((sum, [, file]) => sum + file.size, 0);

function add(more) {
  attached = [...attached, ...more];
  for (const item of more) {
    item.sifting = sift(item)
      .catch(
        (error) =>
          (item.problem = `“${item.name}” could not be read. ${error.message} Remove it, and attach it again.`),
      )
      .then(() => {
        item.sifting = null;
        redraw();
      });
  }
  redraw();
}

function facts({ isFolder, files, leftOut, included, sifting }) {
  if (sifting) return "reading…";
  const names = [...leftOut.keys()].sort();
  const others = names.length > NAMES_SHOWN ? ` and ${names.length - NAMES_SHOWN} more` : "";
  return [
    isFolder && count(files.length, "file"),
    size(bytesOf(files)),
    included.length > 0 && `with ${included.join(", ")}`,
    names.length > 0 && `without ${names.slice(0, NAMES_SHOWN).join(", ")}${others}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function leftOutList(item) {
  const row = (path) => {
    const take = button(
      "Include",
      () => {
        include(item, path);
        redraw();
      },
      ".quiet",
    );
    take.ariaLabel = `Include ${path}`;
    return h("li", h("span", fileName(path), " ", h("small", size(bytesOf(item.leftOut.get(path))))), take);
  };
  const list = lazy(
    `${count(item.leftOut.size, "path")} left out`,
    () => h("ul", [...item.leftOut.keys()].sort().map(row)),
    item.isOpen,
  );
  list.addEventListener("toggle", () => (item.isOpen = list.open));
  return item.leftOut.size > 0 && list;
}

function objection() {
  const twice = attached.find(({ name }, place) => attached.findIndex((other) => other.name === name) < place);
  const empty = attached.find(({ files }) => !files.length);
  const incomplete = attached.find(({ problem }) => problem);
  if (incomplete) return incomplete.problem;
  if (twice) return `Two attachments are named “${twice.name}”. Remove one, or attach the folder that holds both.`;
  if (empty) return `The folder “${empty.name}” has no files to attach.`;
  if (bytesOf(attached.flatMap(({ files, sifting }) => (sifting ? [] : files))) > about.max_upload_bytes)
    return `The attachments are over the limit of ${size(about.max_upload_bytes)}.`;
  return "";
}

export class Attachments {
  #list = h("ul.attached");
  #problem = problemLine();
  #draft;

  constructor(draft, signal) {
    this.#draft = draft;
    redraw = () => this.#draw();
    const picker = (label, attributes) => {
      const onchange = ({ target }) => {
        add(picked(target));
        target.value = "";
      };
      return h("label.button", h("input.unshown", { type: "file", ...attributes, onchange }), label);
    };
    const zone = h(
      "div.drop",
      h("p", "Drop files or a folder here"),
      h(
        "div.actions",
        picker([icon("folder"), "Choose a folder"], { webkitdirectory: true }),
        picker([icon("file"), "Choose files"], { multiple: true }),
      ),
    );
    this.#acceptDrops(zone, signal);
    this.element = h(
      "fieldset",
      h("legend", "Attachments"),
      zone,
      this.#list,
      this.#problem,
      h("small", `They land in /workspace, without what git ignores. Up to ${size(about.max_upload_bytes)} in all.`),
    );
    // A page cannot keep hold of files through a reload, and the task must not start without them unnoticed.
    const lost = attached.length ? [] : (draft.get("attached") ?? []);
    this.#draw();
    if (lost.length) this.#problem.textContent = `The page was loaded anew, so attach these again: ${lost.join(", ")}.`;
  }

  async addTo(form) {
    await Promise.all(attached.map(({ sifting }) => sifting));
    if (objection()) throw new Error(objection());
    for (const item of attached) addFiles(form, item);
    const choices = attached.map(({ name, included, leftOut }) => [
      name,
      { include: included, left_out: [...leftOut.keys()] },
    ]);
    form.set("folders", JSON.stringify(Object.fromEntries(choices)));
  }

  async checkUnchanged() {
    for (const item of attached) {
      const path = await firstUnreadable(item);
      if (path)
        throw new Error(`${path} has changed since it was attached. Remove “${item.name}”, and attach it again.`);
    }
  }

  clear() {
    attached = [];
  }

  /** Anywhere on the page, since a browser would leave it to show a file that missed the zone. */
  #acceptDrops(zone, signal) {
    const listen = (name, handler) =>
      addEventListener(
        name,
        (event) => {
          if (!event.dataTransfer.types.includes("Files")) return;
          event.preventDefault();
          zone.classList.toggle("over", name === "dragover");
          handler?.(event);
        },
        { signal },
      );
    listen("dragover");
    listen("dragleave");
    listen(
      "drop",
      guarded(this.#problem, async ({ dataTransfer }) => add(await dropped(dataTransfer))),
    );
  }

  #draw() {
    this.#draft.set(
      "attached",
      attached.map(({ name }) => name),
    );
    this.#problem.textContent = objection();
    fill(
      this.#list,
      attached.map((item) => {
        const remove = button(
          "Remove",
          () => {
            attached = attached.filter((other) => other !== item);
            this.#draw();
            this.element.querySelector("input").focus();
          },
          ".quiet",
        );
        remove.ariaLabel = `Remove ${item.name}`;
        return h(
          "li",
          icon(item.isFolder ? "folder" : "file"),
          h("span", fileName(item.name), " ", h("small", prose(facts(item)))),
          remove,
          leftOutList(item),
        );
      }),
    );
  }
}
