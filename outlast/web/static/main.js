// Chooses the page by the address's fragment, and keeps the top bar current.

import { activityPage } from "./activity.js";
import { address, get } from "./api.js";
import { boardPage } from "./board.js";
import { fill, problemLine, revealInvalid } from "./dom.js";
import { filesPage } from "./files.js";
import { number } from "./format.js";
import { inboxPage } from "./inbox.js";
import { replaceAddress } from "./links.js";
import { keepPlace } from "./places.js";
import { poll, retry } from "./poll.js";
import { reviewPage } from "./review.js";
import { about, goToSignIn, maySteer, signOut } from "./session.js";
import { spendingPage } from "./spending.js";
import { startPage } from "./start.js";

const PAGES = {
  "/": boardPage,
  "/inbox": inboxPage,
  "/new": startPage,
  "/spending": spendingPage,
  "/task": activityPage,
  "/review": reviewPage,
  "/files": filesPage,
};
const ROLES = { read: "may read", decide: "may decide" };

const element = (id) => document.getElementById(id);
const hasToken = () => location.hash.startsWith("#token=");
const [main, forever] = [document.querySelector("main"), new AbortController().signal];
let leaving = new AbortController();

function route() {
  if (hasToken()) return goToSignIn();
  const [, path, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const page = Object.hasOwn(PAGES, path) ? path : "/";
  leaving.abort();
  leaving = new AbortController();
  scrollTo(0, 0); // First, or the new page would take this for its reader's scrolling.
  fill(main, PAGES[page](new URLSearchParams(query), leaving.signal));
  for (const link of document.querySelectorAll(".top [data-page]"))
    link.ariaCurrent = link.dataset.page === page ? "page" : null;
  keepPlace(main, leaving.signal);
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
}

async function refreshTopBar(signal) {
  const { waiting, has_worker } = await get(address("attention"), signal);
  Object.assign(element("waiting"), { textContent: number(waiting), hidden: !waiting });
  element("trouble").hidden = has_worker;
}

async function start(signal) {
  Object.assign(about, await get(address("about"), signal));
  element("name").textContent = about.name;
  Object.assign(element("role"), { textContent: ROLES[about.role], hidden: maySteer() });
  element("new-task").hidden = !maySteer();
  addEventListener("hashchange", () => {
    element("stale-link").hidden = true;
    route();
  });
  addEventListener("answered", poll(refreshTopBar, 3000, forever));
  route();
}

addEventListener("invalid", revealInvalid, true);
element("sign-out").onclick = signOut;
element("stale-link").hidden = !location.search.startsWith("?stale-link");
replaceAddress(`/${location.hash}`);
if (hasToken()) goToSignIn();
else retry(start, forever, main.appendChild(problemLine()));
