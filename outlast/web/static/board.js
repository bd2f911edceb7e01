// All tasks, with counts, search and filters.

import { address, get } from "./api.js";
import { fill, h, problemLine, refill } from "./dom.js";
import { age, count, number, time } from "./format.js";
import { badge, icon } from "./icons.js";
import { link, replaceAddress, stepIn, taskLink } from "./links.js";
import { poll } from "./poll.js";
import { maySteer } from "./session.js";
import { prose } from "./text.js";

const STATES = ["waiting", "paused", "running", "completed", "failed", "cancelled"];
const PAGE = 50;

export const labelChips = (labels) =>
  Object.entries(labels)
    .map(([key, value]) => `${key}=${value}`)
    .map((label) => h("a.chip", { href: link("", { label }), title: label }, prose(label)));

function row(task) {
  const needs = [task.approvals > 0 && count(task.approvals, "approval"), task.question && "a question"].filter(
    Boolean,
  );
  return h(
    "li.task-row",
    { "data-place": task.id },
    h("a.name", { href: taskLink(task.id) }, prose(task.title || task.id)),
    h("span.state", needs.length > 0 && h("span.needs", needs.join(", ")), badge(task.state)),
    h(
      "span.facts",
      h("code", prose(task.id)),
      task.agent && h("span", prose(task.agent)),
      task.parent && h("span", "part of ", h("a", { href: taskLink(task.parent) }, prose(task.parent))),
      labelChips(task.labels),
    ),
    time(task.ended_at ?? task.started_at, age),
  );
}

function offer(select, all, choices, chosen) {
  const values = [...new Set([...choices, chosen].filter(Boolean))];
  refill(select, values, () => [h("option", { value: "" }, all), values.map((value) => h("option", { value }, value))]);
  select.value = chosen ?? "";
  select.hidden = !values.length;
}

export function boardPage(query, signal) {
  document.title = "Tasks · Outlast";
  const filter = Object.fromEntries(["search", "state", "agent", "label"].map((name) => [name, query.get(name)]));
  let page = stepIn(query, "page") || 1;
  const [problem, states, list, foot] = [
    problemLine(),
    h("div.states", { role: "group", "aria-label": "State" }),
    h("ul.tasks"),
    h("div"),
  ];

  function narrow(name, value) {
    [filter[name], page] = [value || null, 1];
    replaceAddress(link("", filter));
    list.ariaBusy = "true";
    refresh();
  }

  const control = (tag, name, attributes) =>
    h(tag, { ...attributes, oninput: ({ target }) => narrow(name, target.value) });
  const search = control("input", "search", {
    type: "search",
    value: filter.search,
    maxlength: 1000,
    placeholder: "Search prompts and ids",
    "aria-label": "Search",
  });
  const [agent, label] = [
    control("select", "agent", { "aria-label": "Agent", hidden: true }),
    control("select", "label", { "aria-label": "Label", hidden: true }),
  ];

  function stateButton(state, total) {
    const attributes = {
      type: "button",
      "aria-pressed": String(filter.state === state),
      onclick: () => narrow("state", state),
    };
    return h("button", attributes, state && icon(state), state ?? "all", " ", h("b", number(total)));
  }

  function pager(total) {
    const go = (text, page) => h("a.button", { href: link("", { ...filter, page }) }, text);
    const range = `${number(Math.min(total, (page - 1) * PAGE + 1))}–${number(Math.min(total, page * PAGE))} of ${number(total)}`;
    return (
      (total > PAGE || page > 1) &&
      h(
        "nav.pager",
        { "aria-label": "More tasks" },
        h("span.muted", range),
        page > 1 && go("Newer", page - 1),
        total > page * PAGE && go("Older", page + 1),
      )
    );
  }

  function nothing() {
    if (Object.values(filter).some(Boolean))
      return h("p.empty", "No task matches. ", h("a", { href: "#/?all" }, "Show all"));
    return h("p.empty", "No tasks yet. ", maySteer() && h("a", { href: link("new") }, "Start the first one"));
  }

  const refresh = poll(
    async (signal) => {
      const asked = () => address("board", { ...filter, offset: (page - 1) * PAGE, limit: PAGE });
      const url = asked();
      const { tasks, total, counts, agents, labels } = await get(url, signal);
      if (url !== asked()) return; // The filter changed meanwhile, which has also ended the pause.
      const all = Object.values(counts).reduce((sum, each) => sum + each, 0);
      refill(states, [counts, filter.state], () => [
        stateButton(null, all),
        STATES.map((state) => stateButton(state, counts[state] ?? 0)),
      ]);
      refill(list, [tasks, tasks.map((task) => age(task.ended_at ?? task.started_at))], () => tasks.map(row));
      refill(foot, [total, page, filter], () => (total ? pager(total) : nothing()));
      offer(agent, "Any agent", agents, filter.agent);
      offer(label, "Any label", labels, filter.label);
      list.ariaBusy = null;
    },
    2000,
    signal,
    problem,
  );

  fill(foot, h("p.empty", "Loading…"));
  return [
    h("div.title", h("h1", "Tasks")),
    h("search.filters", h("div.search", icon("search"), search), agent, label),
    states,
    problem,
    list,
    foot,
  ];
}
