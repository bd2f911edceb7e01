// Talking to the API.

import { pass, signOut } from "./session.js";

const AUTHORIZATION = `Bearer ${pass}`;
const unreachable = () => new Error("The server cannot be reached.");

/** A list in `query` repeats its name. What is null, undefined or false is left out. */
export function queryString(query) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  return new URLSearchParams(pairs.filter(([, value]) => value != null && value !== false)).toString();
}

export const address = (path, query = {}) => `/api/${path}?${queryString(query)}`;

function refusal(status, text) {
  if (status === 401) signOut();
  try {
    return Object.assign(new Error(), JSON.parse(text));
  } catch {
    return new Error(`The server answered ${status}.`);
  }
}

export async function request(url, { headers, ...options } = {}) {
  const response = await fetch(url, { ...options, headers: { ...headers, Authorization: AUTHORIZATION } }).catch(
    (error) => {
      throw error.name === "AbortError" ? error : unreachable();
    },
  );
  if (!response.ok) throw refusal(response.status, await response.text());
  return response;
}

/** Where the browser can, an integer too large for a number keeps its digits through `JSON.stringify`. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    context && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value,
  );

export const get = async (url, signal) => parse(await (await request(url, { signal })).text());

/** `body` is JSON text, or an object. */
export async function post(url, body = {}) {
  const response = await request(url, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: typeof body === "string" ? body : JSON.stringify(body),
  });
  return response.status === 204 ? null : parse(await response.text());
}

/** Post a form, and tell `onProgress` the bytes sent and in all, which `fetch` cannot. */
export function upload(url, form, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.open("POST", url);
    xhr.setRequestHeader("Authorization", AUTHORIZATION);
    xhr.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
    xhr.onload = () =>
      xhr.status === 201 ? resolve(JSON.parse(xhr.responseText)) : reject(refusal(xhr.status, xhr.responseText));
    xhr.onerror = () => reject(unreachable());
    xhr.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => xhr.abort());
    xhr.send(form);
  });
}

/** Save a file, a patch or an archive to disk. `path` is percent-encoded already, since it need not be UTF-8. */
export async function download(of, query, path) {
  const { url } = await post(address("task/ticket", { of, ...query }) + (path ? `&path=${path}` : ""));
  Object.assign(document.createElement("a"), { href: url, download: "" }).click();
}

/** Server-sent events as `[name, data]`. `EventSource` will not do: it cannot send a token. */
export async function* events(url, signal) {
  const reader = (await request(url, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, name] = ["", ""];
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = chunk.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event: ")) name = line.slice(7);
      if (line.startsWith("data: ")) yield [name, parse(line.slice(6))];
    }
  }
}

export const newId = (prefix) =>
  `${prefix}-${[...crypto.getRandomValues(new Uint8Array(6))].map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
