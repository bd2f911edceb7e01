// A model's Markdown. The server has parsed it into a tree; only these elements are ever made of it.

import { button, h } from "./dom.js";
import { folded, prose } from "./text.js";

const PLAIN = new Set("p em strong s code ul li blockquote hr br thead tbody tr".split(" "));
// A reply's headings rank below the page's own.
const HEADINGS = { h1: "h4.large", h2: "h4", h3: "h5", h4: "h6", h5: "h6", h6: "h6" };

function draw(node) {
  if (typeof node === "string") return prose(node);
  const { tag, attributes } = node;
  if (tag === "pre") return folded("pre", node.children.join(""), { lines: 30 });
  const children = node.children.map(draw);
  if (tag === "a")
    return h("a", { href: attributes.href, title: attributes.href, target: "_blank", rel: "noreferrer" }, children);
  if (tag === "ol") {
    const list = h("ol", { start: attributes.start }, children);
    list.style.setProperty("--digits", String(list.start + list.children.length - 1).length);
    return list;
  }
  if (tag === "th" || tag === "td") return h(tag, { "data-align": attributes.align }, children);
  if (tag === "table")
    return h("div.scrolls", { tabindex: 0, role: "group", "aria-label": "Table" }, h("table", children));
  return PLAIN.has(tag) ? h(tag, children) : h(HEADINGS[tag] ?? "span", { title: attributes.title }, children);
}

/** `tree` is null for a text too long to parse. One of more than about `lines` is folded. */
export function markdown(tree, text, lines = 24) {
  if (!tree) return folded("p.prose", text, { lines });
  const body = h("div.markdown", tree.map(draw));
  if (text.split("\n").length + text.length / 120 < lines * 1.5) return body;
  const fold = (isFolded) => {
    body.classList.toggle("clamped", isFolded);
    toggle.textContent = isFolded ? "Show all" : "Show less";
  };
  const toggle = button("", () => fold(!body.classList.contains("clamped")), ".more");
  body.style.setProperty("--lines", lines);
  body.addEventListener("focusin", () => fold(false));
  fold(true);
  return h("div.folded", body, toggle);
}
