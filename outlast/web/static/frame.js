// The head of a task's pages: its title, its state, the buttons that steer it, and the tabs.

import { address, post } from "./api.js";
import { labelChips } from "./board.js";
import { button, dialog, fill, guarded, h, problemLine, refill } from "./dom.js";
import { hasEnded } from "./feed.js";
import { number } from "./format.js";
import { badge, icon } from "./icons.js";
import { link } from "./links.js";
import { about, maySteer } from "./session.js";
import { prose } from "./text.js";

const TABS = { task: "Activity", review: "Changes", files: "Files" };
const UNDER_WAY = { pause: "Pausing…", resume: "Resuming…", cancel: "Cancelling…" };

function controls(feed, underWay, problem) {
  const { state } = feed.status;
  const act = (verb) => guarded(problem, () => feed.act(verb));
  const warning = () =>
    h("p", "A running command is stopped. The last step stays, and the task can be resumed from it.");
  const cancel = () => dialog("Cancel this task?", warning, "Cancel task", () => feed.act("cancel"));
  const isHeld = underWay ? underWay === "pause" : state === "paused";
  if (!maySteer() || underWay === "cancel") return null;
  if (hasEnded({ state })) return button("Delete", () => confirmDeletion(feed.id), ".danger");
  return [
    isHeld ? button("Resume", act("resume")) : button("Pause", act("pause")),
    button("Cancel", cancel, ".danger"),
  ];
}

function confirmDeletion(id) {
  const warning = () =>
    h("p", "Its conversation and files are removed for good, with those of its sub-agents and attempts.");
  async function remove() {
    await post(address("task/delete", { id }));
    location.replace(link(""));
  }
  dialog("Delete this task?", warning, "Delete task", remove, ".destroys");
}

export function taskFrame(feed, page) {
  const { id } = feed;
  const [title, facts, actions, changed, problem] = [
    h("h1", prose(id)),
    h("p.facts", { "aria-live": "polite" }),
    h("div.actions"),
    h("span.tally"),
    problemLine(),
  ];
  let [underWay, links] = [undefined, []];

  function draw() {
    const { state, agent, labels } = feed.status;
    refill(facts, [state, underWay, agent, labels, links], () => [
      badge(state),
      underWay && h("span.pending", UNDER_WAY[underWay]),
      agent && h("span", prose(agent)),
      h("code", { title: id }, prose(id)),
      links.map(({ name, url }) =>
        h("a.outside", { href: url, target: "_blank", rel: "noreferrer" }, prose(name), icon("external")),
      ),
      labelChips(labels),
    ]);
    refill(actions, [state, underWay], () => controls(feed, underWay, problem));
  }

  document.title = `${id} · Outlast`;
  feed.on("status", draw);
  feed.on("pending", (pending) => {
    underWay = pending.findLast(({ action }) => action in UNDER_WAY)?.action;
    draw();
  });
  feed.on("links", (latest) => {
    links = latest;
    draw();
  });
  feed.on("outline", (outline) => {
    refill(title, outline.title, () => prose(outline.title || id));
    title.title = outline.title;
    document.title = `${outline.title || id} · Outlast`;
  });
  feed.on("changes", ({ total }) => fill(changed, total > 0 && number(total)));

  const tabs = Object.entries(TABS).map(([name, label]) =>
    h(
      "a",
      { href: link(name, { id }), "aria-current": name === page && "page" },
      label,
      name === "review" && [" ", changed],
    ),
  );
  const temporal =
    about.temporal_ui &&
    h(
      "a.elsewhere",
      {
        href: `${about.temporal_ui}/${encodeURIComponent(id)}`,
        target: "_blank",
        rel: "noreferrer",
        "aria-label": "Open in Temporal",
      },
      h("span", "Open in Temporal"),
      icon("external"),
    );
  return [
    h("header.task-head", title, actions, facts, h("nav.tabs", { "aria-label": "Task" }, tabs, temporal), problem),
    feed.problems,
  ];
}

/** For a page that shows the files of one step: says so when later steps have changed them. */
export function newerNotice(feed, shownStep, latestLink) {
  const notice = h("p.notice", { role: "status", hidden: true });
  feed.on("workspace", (step) => {
    notice.hidden = !(step > shownStep());
    fill(notice, `Step ${step} has changed files since. `, h("a", { href: latestLink(step) }, "Show the latest"));
  });
  return notice;
}
