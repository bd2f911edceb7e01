// Files and folders for a new task, picked or dropped.

import { button, fill, guarded, h, problemLine } from "./dom.js";
import { count, size } from "./format.js";
import { icon } from "./icons.js";
import { about } from "./session.js";
import { fileName } from "./text.js";

/** Each is `{name, isFolder, files: [[path, File]], leftOut}`. Kept here, they outlast the page that shows them. */
let attached = [];

const bytesOf = (files) => files.reduce((sum, [, file]) => sum + file.size, 0);
const promised = (start) => new Promise(start);

/** The server leaves out all that `--file` does. A virtual environment is large, and need not even be sent. */
function folder(name, all) {
  const marker = "/pyvenv.cfg";
  const leftOut = all.filter(([path]) => path.endsWith(marker) && path !== name + marker).map(([path]) => path.slice(0, 1 - marker.length));
  return { name, isFolder: true, files: all.filter(([path]) => !leftOut.some((prefix) => path.startsWith(prefix))), leftOut };
}

const single = (file) => ({ name: file.name, isFolder: false, files: [[file.name, file]], leftOut: [] });

async function filesBelow(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await promised(entry.file.bind(entry))]];
  const [reader, found] = [entry.createReader(), []];
  // A reader gives a hundred entries at a time.
  for (let batch; (batch = await promised(reader.readEntries.bind(reader))).length; ) found.push(await Promise.all(batch.map(filesBelow)));
  return found.flat(2);
}

function dropped({ items }) {
  // All is taken from the event at once, since it is emptied as soon as its handler yields.
  const given = [...items].filter(({ kind }) => kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  return Promise.all(given.map(async ([entry, file]) => (entry?.isDirectory ? folder(entry.name, await filesBelow(entry)) : single(file))));
}

function picked({ files, webkitdirectory }) {
  if (!webkitdirectory) return [...files].map(single);
  const all = [...files].map((file) => [file.webkitRelativePath, file]);
  return all.length ? [folder(all[0][0].split("/")[0], all)] : [];
}

function objection() {
  const twice = attached.find(({ name }, place) => attached.findIndex((other) => other.name === name) < place);
  const empty = attached.find(({ files }) => !files.length);
  if (twice) return `Two attachments are named “${twice.name}”. Remove one, or attach the folder that holds both.`;
  if (empty) return `The folder “${empty.name}” has no files to attach.`;
  if (bytesOf(attached.flatMap(({ files }) => files)) > about.max_upload_bytes) return `The attachments are over the limit of ${size(about.max_upload_bytes)}.`;
  return "";
}

export class Attachments {
  #list = h("ul.attached");
  #problem = problemLine();
  #draft;

  constructor(draft, signal) {
    this.#draft = draft;
    const picker = (label, attributes) => {
      const onchange = ({ target }) => {
        this.#add(picked(target));
        target.value = "";
      };
      return h("label.button", h("input.unshown", { type: "file", ...attributes, onchange }), label);
    };
    const zone = h("div.drop",
      h("p", "Drop files or a folder here"),
      h("div.actions",
        picker([icon("folder"), "Choose a folder"], { webkitdirectory: true }),
        picker([icon("file"), "Choose files"], { multiple: true }),
      ),
    );
    this.#acceptDrops(zone, signal);
    this.element = h("fieldset", h("legend", "Attachments"), zone, this.#list, this.#problem,
      h("small", `They land in /workspace, without what git ignores. Up to ${size(about.max_upload_bytes)} in all.`),
    );
    // A page cannot keep hold of files through a reload, and the task must not start without them unnoticed.
    const lost = attached.length ? [] : (draft.get("attached") ?? []);
    this.#draw();
    if (lost.length) this.#problem.textContent = `The page was loaded anew, so attach these again: ${lost.join(", ")}.`;
  }

  addTo(form) {
    if (objection()) throw new Error(objection());
    for (const { isFolder, files } of attached) {
      for (const [path, file] of files) form.append(isFolder ? "tree" : "files", file, path);
    }
  }

  clear() {
    attached = [];
  }

  /** Anywhere on the page, since a browser would leave it to show a file that missed the zone. */
  #acceptDrops(zone, signal) {
    const add = guarded(this.#problem, async (event) => this.#add(await dropped(event.dataTransfer)));
    const listen = (name, handler) =>
      addEventListener(name, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        zone.classList.toggle("over", name === "dragover");
        handler?.({ dataTransfer: event.dataTransfer, currentTarget: zone, preventDefault() {} });
      }, { signal });
    listen("dragover");
    listen("dragleave");
    listen("drop", add);
  }

  #add(more) {
    attached = [...attached, ...more];
    this.#draw();
  }

  #draw() {
    this.#draft.set("attached", attached.map(({ name }) => name));
    this.#problem.textContent = objection();
    fill(this.#list, attached.map((item) => {
      const remove = button("Remove", () => {
        attached = attached.filter((other) => other !== item);
        this.#draw();
        this.element.querySelector("input").focus();
      }, ".quiet");
      remove.ariaLabel = `Remove ${item.name}`;
      const facts = [item.isFolder && count(item.files.length, "file"), size(bytesOf(item.files)), item.leftOut.length > 0 && `without ${item.leftOut.join(", ")}`];
      return h("li", icon(item.isFolder ? "folder" : "file"), h("span", fileName(item.name), " ", h("small", facts.filter(Boolean).join(" · "))), remove);
    }));
  }
}
