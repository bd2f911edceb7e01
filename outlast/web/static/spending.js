// What all tasks have spent on models.

import { address, get } from "./api.js";
import { fill, h, problemLine } from "./dom.js";
import { money, number } from "./format.js";
import { link } from "./links.js";
import { retry } from "./poll.js";
import { prose } from "./text.js";

const PERIODS = { 1: "Last 24 hours", 7: "Last 7 days", 30: "Last 30 days", all: "All stored tasks" };
const COLUMNS = { tasks: "Tasks", turns: "Replies", input_tokens: "Tokens in", output_tokens: "Tokens out" };
const DAY_MS = 86_400_000;

const groupName = (by) => ({ agent: "Agent", person: "Person" })[by] ?? by.replace(/^label:/, "Label ");

function costOf(rows) {
  const cost = rows.reduce((sum, row) => sum + row.cost, 0);
  if (!rows.some((row) => row.cost_is_partial)) return money(cost);
  return cost ? `at least ${money(cost)}` : "unknown";
}

function table(by, rows) {
  const header = (text) => h("th", { scope: "col" }, text);
  const line = (name, rows, columns) =>
    h(
      "tr",
      h("th", { scope: "row" }, name),
      h("td", costOf(rows)),
      Object.keys(COLUMNS).map((column) =>
        h("td", columns.includes(column) && number(rows.reduce((sum, row) => sum + row[column], 0))),
      ),
    );
  const unnamed = h("span.muted", by === "person" ? "Not recorded" : "Without this label");
  // A task that was handed from one agent to another is in the rows of both, so that column has no sum.
  const [all, summed] = [Object.keys(COLUMNS), Object.keys(COLUMNS).slice(by === "agent" ? 1 : 0)];
  return h(
    "div.card.scrolls",
    { tabindex: 0, role: "group", "aria-label": "Spending" },
    h(
      "table.spending",
      h("thead", h("tr", [groupName(by), "Cost", ...Object.values(COLUMNS)].map(header))),
      h(
        "tbody",
        rows.map((row) => line(row.name === null ? unnamed : prose(row.name), [row], all)),
      ),
      rows.length > 1 && h("tfoot", line("Total", rows, summed)),
    ),
  );
}

export function spendingPage(query, signal) {
  document.title = "Spending · Outlast";
  const chosen = {
    by: query.get("by") || "agent",
    days: Object.hasOwn(PERIODS, query.get("days")) ? query.get("days") : "30",
  };
  const since = chosen.days === "all" ? null : new Date(Date.now() - chosen.days * DAY_MS).toISOString();
  const [problem, content] = [problemLine(), h("div", h("p.empty", "Loading…"))];
  const select = (name, label) =>
    h("select", {
      "aria-label": label,
      onchange: ({ target }) => (location.hash = link("spending", { ...chosen, [name]: target.value })),
    });
  const options = (name, pairs) =>
    pairs.map(([value, text]) => h("option", { value, selected: value === chosen[name] }, text));
  const [groups, periods] = [select("by", "Group by"), select("days", "Period")];
  function offerGroups(labels) {
    const all = new Set(["agent", "person", ...labels.map((label) => `label:${label.split("=")[0]}`), chosen.by]);
    fill(
      groups,
      options(
        "by",
        [...all].map((by) => [by, `By ${by.replace(/^label:/, "label ")}`]),
      ),
    );
  }
  offerGroups([]);
  fill(periods, options("days", Object.entries(PERIODS)));

  retry(
    async (signal) => {
      const [rows, { labels }] = await Promise.all([
        get(address("usage", { by: chosen.by, since }), signal),
        get(address("board", { limit: 1 }), signal),
      ]);
      offerGroups(labels);
      fill(content, rows.length ? table(chosen.by, rows) : h("p.empty", "Nothing was spent in this period."));
    },
    signal,
    problem,
  );
  return h(
    "div.narrow",
    h("div.title", h("h1", "Spending")),
    h("div.filters.spaced", groups, periods),
    problem,
    content,
    h("p.remark.spaced", "Only model requests count. A task that was deleted no longer does."),
  );
}
