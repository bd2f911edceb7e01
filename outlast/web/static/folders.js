// Reading what was picked or dropped. Each attachment is `{name, isFolder, files: [[path, File]], leftOut, included}`.
// `leftOut` has the files that are not sent, by the topmost path that holds only such files.

import { address, request } from "./api.js";

// The files from which the server can tell what git ignores.
const RULES = /\/(\.gitignore|pyvenv\.cfg|\.git|\.git\/(HEAD|config|index|sharedindex\.\w+|info\/exclude))$/;
const PATHS_A_REQUEST = 40_000;

const promised = (start) => new Promise(start);
const attachment = (name, isFolder, files) => ({ name, isFolder, files, leftOut: new Map(), included: [] });
const folder = (name, files) => attachment(name, true, files);
const single = (file) => attachment(file.name, false, [[file.name, file]]);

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
  return all.length ? [{ ...folder(all[0][0].split("/")[0], all), isPicked: true }] : [];
}

export function addFiles(form, { isFolder, files }) {
  for (const [path, file] of files)
    form.append(isFolder ? "tree" : "files", file, isFolder ? encodeURIComponent(path) : path);
}

/** `a/b/c` gives `a/`, `a/b/` and `a/b/c`. */
const ancestry = (path) => [...path.matchAll(/\/|$/g)].map(({ index }) => path.slice(0, index + 1));

/** Whether packages of the folder may be linked from its `node_modules`, in a way that git's index does not show. */
async function mayHaveLinkedPackages({ name, files }) {
  const fileAt = (wanted) => files.find(([path]) => path === `${name}/${wanted}`)?.[1];
  const hasWorkspaces = fileAt("pnpm-workspace.yaml") || /"workspaces"\s*:/.test(await fileAt("package.json")?.text());
  return hasWorkspaces && (!fileAt(".git/index") || files.some(([path]) => path.includes("/node_modules/")));
}

/** The folder picker of Chromium leaves out a folder that a symlink points to. A drop has all of them. */
async function whyIncomplete(attachment, missing) {
  const cause = "since a browser's picker skips a folder that a link points to.";
  const advice = `Remove “${attachment.name}”, and drop the folder on this page instead.`;
  if (missing.length) return `Git tracks ${missing.join(", ")}, but none of it came, perhaps ${cause} ${advice}`;
  return (await mayHaveLinkedPackages(attachment)) && `Some packages may be missing, ${cause} ${advice}`;
}

/** Take from a folder what the server would leave out in any case, which is often most of it. */
export async function sift(attachment) {
  if (!attachment.isFolder) return;
  const within = (path) => path.slice(attachment.name.length + 1);
  const all = attachment.files;
  const [rules, unwanted] = [all.filter(([path]) => RULES.test(path)), new Set()];
  const present = new Set(all.flatMap(([path]) => ancestry(within(path))));
  const missing = new Set();
  for (let from = 0; from < all.length; from += PATHS_A_REQUEST) {
    const body = new FormData();
    body.set("paths", JSON.stringify(all.slice(from, from + PATHS_A_REQUEST).map(([path]) => within(path))));
    addFiles(body, { isFolder: true, files: rules });
    const sifted = await (await request(address("tasks/left-out"), { method: "POST", body })).json();
    for (const path of sifted.left_out) unwanted.add(path);
    for (const path of sifted.missing) if (!present.has(`${path}/`)) missing.add(`${path}/`);
  }
  attachment.problem = attachment.isPicked && (await whyIncomplete(attachment, [...missing]));
  attachment.files = all.filter(([path]) => !unwanted.has(within(path)));
  const kept = new Set(attachment.files.flatMap(([path]) => ancestry(within(path))));
  const others = all.filter(([path]) => unwanted.has(within(path)));
  attachment.leftOut = Map.groupBy(others, ([path]) => ancestry(within(path)).find((each) => !kept.has(each)));
}

/** Send one of the paths in `leftOut` after all. */
export function include(attachment, path) {
  attachment.files = attachment.files.concat(attachment.leftOut.get(path));
  attachment.leftOut.delete(path);
  attachment.included.push(path);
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
