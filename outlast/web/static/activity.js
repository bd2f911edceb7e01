// A task's main page: its steps, live, and below them what it does now, asks, or has come to.

import { composer } from "./composer.js";
import { button, h, refill } from "./dom.js";
import { TaskFeed, hasEnded } from "./feed.js";
import { taskFrame } from "./frame.js";
import { icon } from "./icons.js";
import { CardList } from "./inbox.js";
import { link, stepIn, taskLink } from "./links.js";
import { LiveOutput } from "./live.js";
import { markdown } from "./markdown.js";
import { maySteer } from "./session.js";
import { sidebar } from "./sidebar.js";
import { advice, exact, folded, prose } from "./text.js";
import { Timeline } from "./timeline.js";

const PENDING = {
  start: "Accepted. It begins when a worker takes it up.",
  decide: "A decision is accepted. It takes effect when a worker runs.",
  pause: "Pause accepted. The task stops after the step under way.",
  resume: "Resume accepted. The task goes on when a worker takes it up.",
  cancel: "Cancel accepted. The task ends when a worker takes it up.",
};
const AT_REST = {
  paused: "Paused. Nothing runs until it is resumed.",
  cancelled: "Cancelled. It can be resumed from its last step.",
};

function childAtWork({ id, agent, title, state }) {
  return h("p.doing", icon(state), h("span", prose(agent), ": ", h("a", { href: taskLink(id) }, prose(title))));
}

/** A warning that names a step links to it. */
function warningLine(id, warning) {
  const [, step, rest] = /^Step (\d+)(:[^]*)/.exec(warning) ?? [];
  return h(
    "p.notice",
    step ? [h("a", { href: taskLink(id, { step }) }, `Step ${step}`), advice(rest, id)] : advice(warning, id),
  );
}

/** For the page of an attempt: whether it won, or why it did not. */
function attemptLine({ id, kept, reason }) {
  if (kept === id) return h("p.at-rest", icon("completed"), "This attempt passed first, and its work was kept.");
  const winner = h("a", { href: taskLink(kept) }, "Open the attempt that was kept");
  return kept && h("p.at-rest", icon("cancelled"), h("span", advice(reason, id), " ", winner));
}

const findRelative = (relative, id) =>
  relative.id === id ? relative : relative.children.map((child) => findRelative(child, id)).find(Boolean);

function notices({ id, retrying, warnings, error, state, doing, waiting_for, children }, attempt) {
  const atWork = children.filter((child) => !hasEnded(child));
  return [
    warnings.map((warning) => warningLine(id, warning)),
    retrying && h("p.notice", h("b", `Retrying ${retrying.what}, attempt ${retrying.attempt}: `), prose(retrying.why)),
    error &&
      h(
        "section.card.failure",
        { "aria-label": "Failure" },
        h("h2", icon("failed"), h("span", prose(error.kind.replaceAll("_", " ")))),
        folded("p.prose", error.message, { show: (text) => advice(text, id) }),
      ),
    attempt?.kept && hasEnded({ state })
      ? attemptLine(attempt)
      : !error && AT_REST[state] && h("p.at-rest", icon(state), AT_REST[state]),
    waiting_for && h("p.at-rest", icon("paused"), h("span", "It waits for ", prose(waiting_for), ".")),
    atWork.map(childAtWork),
    state === "running" &&
      !retrying &&
      !atWork.length &&
      doing &&
      h("p.doing", icon("running"), h("span", exact(doing))),
  ];
}

function pendingAction({ action, by, text }, status) {
  if (action !== "say") return h("p.pending", PENDING[action]);
  const fate = hasEnded(status)
    ? h("p.remark", "The task ended before the agent read this. It will if the task is resumed.")
    : h("p.pending", "Accepted. The agent reads it before its next model call.");
  return h("div.said.person.unread", h("b", prose(by ?? "A person")), folded("p.prose", text || "Go on."), fate);
}

function result(id, { result: value }, tree) {
  const body =
    typeof value === "string"
      ? markdown(tree, value, 60)
      : folded("pre", JSON.stringify(value, null, 2), { lines: 40 });
  const actions = h(
    "div.actions",
    h("a.button", { href: link("review", { id }) }, "Review and download"),
    h("a.button", { href: link("files", { id }) }, "Browse files"),
  );
  return h("section.card.result", { "aria-label": "Result" }, h("h2", icon("completed"), "Result"), body, actions);
}

/** Keeps the end of `course` in view as it grows, for as long as the reader stays there. */
function follower(course, signal, isOn) {
  const gap = () => course.getBoundingClientRect().bottom - innerHeight;
  const measure = () => ({ y: scrollY, height: course.offsetHeight });
  let last = measure();
  function showEnd() {
    // A result or a card that is taller than the window is read from its start.
    const start = course.querySelector(".failure, .asks:not(.closed), .result");
    course.scrollIntoView({ block: "end" });
    if (
      start &&
      start.getBoundingClientRect().top < parseFloat(getComputedStyle(document.documentElement).scrollPaddingTop)
    )
      start.scrollIntoView();
  }
  const observer = new ResizeObserver(() => {
    if (isOn && gap() > 0) showEnd();
    last = measure();
  });
  observer.observe(course);
  signal.addEventListener("abort", () => observer.disconnect());
  addEventListener(
    "scroll",
    () => {
      // The browser scrolls too, when a part of the page shrinks. Only a reader's scrolling counts.
      if (scrollY !== last.y && course.offsetHeight === last.height) isOn = Math.abs(gap()) < 60;
      last.y = scrollY;
    },
    { signal },
  );
  // What a reader unfolds must stay where it is.
  course.addEventListener("click", ({ target }) => target.closest("summary, .more") && (isOn = false));
  for (const name of ["submit", "answered"]) course.addEventListener(name, () => (isOn = true));
  return () => isOn;
}

export function activityPage(query, signal) {
  const [id, wanted] = [query.get("id") ?? "", stepIn(query, "step")];
  const [feed, timeline, live, cards] = [
    new TaskFeed(id, signal),
    new Timeline(id),
    new LiveOutput(),
    new CardList(id),
  ];
  const [now, pending, outcome, leftOut] = [h("div.now"), h("div.now", { role: "status" }), h("div"), h("div.now")];
  const frame = taskFrame(feed, "task");
  // Each step has two controls or more, which would all come before an approval's buttons.
  const afterSteps = timeline.element.appendChild(h("h2.unshown", { tabindex: -1 }, "Now"));
  const skip = button("Skip the steps", () => afterSteps.focus(), ".skip");
  const course = h(
    "div.course",
    h("h2.unshown", "Steps"),
    timeline.element,
    live.element,
    now,
    outcome,
    cards.element,
    pending,
    maySteer() && composer(feed),
  );
  const isFollowed = follower(course, signal, wanted === null);
  let [pastWarnings, attempt, firstOwnStep] = [[], null, 0];

  function showNotices() {
    const { step, usage, result, workspace, ...shown } = feed.status;
    shown.warnings = shown.warnings.filter((warning) => !pastWarnings.includes(warning));
    refill(now, [shown, attempt?.kept, attempt?.reason], () => notices(shown, attempt));
  }

  feed.on("output", (output) => live.add(output));
  feed.on("step", (entry) => {
    live.clear();
    timeline.add(entry, isFollowed());
  });
  feed.on("status", (status) => {
    showNotices();
    if (status.state === "completed") return;
    refill(outcome, null, () => null);
    timeline.hideReply(null);
  });
  feed.on("family", (root) => {
    attempt = findRelative(root, id);
    showNotices();
  });
  feed.on("actions", (actions) => timeline.showActions(Object.groupBy(actions, ({ after }) => after ?? firstOwnStep)));
  feed.on("outline", (outline) => {
    const { status } = feed;
    [pastWarnings, firstOwnStep] = [outline.past_warnings, (outline.forked_from?.step ?? -1) + 1];
    showNotices();
    timeline.item(0)?.querySelector(".body").append(leftOut);
    refill(leftOut, outline.notices, () => outline.notices.map((line) => h("p.notice", prose(line))));
    if (hasEnded(status)) live.showCutShort(outline.unfinished_output);
    if (status.state !== "completed" || status.result == null) return;
    refill(outcome, [status.step, outline.result], () => result(id, status, outline.result));
    timeline.hideReply(status.result && typeof status.result === "string" ? status.step : null);
  });
  feed.on("inbox", (inbox) => {
    cards.update(inbox);
    const own = (items) => items.filter(({ task }) => task === id);
    timeline.hideCalls(
      own(inbox.approvals).map(({ call }) => call),
      own(inbox.questions).some(({ kind }) => kind === "question"),
    );
  });
  feed.on("pending", (actions) => {
    const others = cards.showPending(actions);
    refill(pending, [others, hasEnded(feed.status)], () => others.map((action) => pendingAction(action, feed.status)));
  });
  feed.on("tick", async (signal) => {
    await cards.settle(signal);
    cards.tidy();
  });
  course.addEventListener("answered", () => feed.acted());

  const aside = sidebar(feed);
  feed.start(async ({ step }) => {
    const next = await timeline.open(step, wanted);
    timeline.item(wanted)?.classList.add("wanted");
    timeline.item(wanted)?.scrollIntoView();
    return next;
  });
  return [skip, frame, h("div.activity", course, aside)];
}
