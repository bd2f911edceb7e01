// Reading what was picked or dropped. Each attachment is `{name, isFolder, files: [[path, File]], leftOut}`.

import { address, request } from "./api.js";

// The files from which the server can tell what git ignores.
const RULES = /\/(\.gitignore|pyvenv\.cfg|\.git|\.git\/(HEAD|config|index|sharedindex\.\w+|info\/exclude))$/;
const PATHS_A_REQUEST = 40_000;

const promised = (start) => new Promise(start);
const folder = (name, files) => ({ name, isFolder: true, files, leftOut: [] });
const single = (file) => ({ name: file.name, isFolder: false, files: [[file.name, file]], leftOut: [] });

async function filesBelow(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await promised(entry.file.bind(entry))]];
  const [reader, found] = [entry.createReader(), []];
  // A reader gives a hundred entries at a time.
  for (let batch; (batch = await promised(reader.readEntries.bind(reader))).length;)
    found.push(await Promise.all(batch.map(filesBelow)));
  return found.flat(2);
}

export function dropped({ items }) {
  // All is taken from the event at once, since it is emptied as soon as its handler yields.
  const given = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  return Promise.all(
    given.map(async ([entry, file]) =>
      entry?.isDirectory ? folder(entry.name, await filesBelow(entry)) : single(file),
    ),
  );
}

export function picked({ files, webkitdirectory }) {
  if (!webkitdirectory) return [...files].map(single);
  // The path has a slash for each backslash of the name.
  const all = [...files].map((file) => [file.webkitRelativePath.slice(0, -file.name.length) + file.name, file]);
  return all.length ? [folder(all[0][0].split("/")[0], all)] : [];
}

export function addFiles(form, { isFolder, files }) {
  for (const [path, file] of files)
    form.append(isFolder ? "tree" : "files", file, isFolder ? encodeURIComponent(path) : path);
}

/** `a/b/c` gives `a/`, `a/b/` and `a/b/c`. */
const ancestry = (path) => [...path.matchAll(/\/|$/g)].map(({ index }) => path.slice(0, index + 1));

/** Take from a folder what the server would leave out in any case, which is often most of it. */
export async function sift(attachment) {
  const within = (path) => path.slice(attachment.name.length + 1);
  const [rules, unwanted] = [attachment.files.filter(([path]) => RULES.test(path)), new Set()];
  if (!attachment.isFolder || !rules.length) return;
  for (let from = 0; from < attachment.files.length; from += PATHS_A_REQUEST) {
    const body = new FormData();
    body.set(
      "paths",
      JSON.stringify(attachment.files.slice(from, from + PATHS_A_REQUEST).map(([path]) => within(path))),
    );
    addFiles(body, { isFolder: true, files: rules });
    for (const path of await (await request(address("tasks/left-out"), { method: "POST", body })).json())
      unwanted.add(path);
  }
  attachment.files = attachment.files.filter(([path]) => !unwanted.has(within(path)));
  const kept = new Set(attachment.files.flatMap(([path]) => ancestry(within(path))));
  attachment.leftOut = [...new Set([...unwanted].map((path) => ancestry(path).find((each) => !kept.has(each))))];
}

/** A browser refuses to send a file that has changed since it was chosen, and blames the network. */
export async function firstUnreadable({ files }) {
  for (const [path, file] of files) {
    if (
      await file
        .slice(0, 1)
        .arrayBuffer()
        .then(
          () => false,
          () => true,
        )
    )
      return path;
  }
  return null;
}
