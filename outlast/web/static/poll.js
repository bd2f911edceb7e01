// Asking again: to stay current, and to get over a request that failed.

import { fill, withCode } from "./dom.js";

/**
 * Run `work` now and again after each pause, until it returns true or `signal` aborts. It rests while the tab
 * is out of view, since a browser has only six connections to a host for all of its tabs. Failures are shown
 * in `problem`. Returns a function that cuts the pause short.
 */
export function poll(work, pauseMs, signal, problem) {
  let wake = () => {};
  let round;
  document.addEventListener("visibilitychange", () => (document.hidden ? round?.abort() : wake()), { signal });
  (async () => {
    for (let isFirst = true, isDone = false; !signal.aborted; isFirst = false) {
      const woken = new Promise((resolve) => (wake = resolve));
      round = new AbortController();
      try {
        if (isFirst || !document.hidden) isDone = (await work(AbortSignal.any([signal, round.signal]))) === true;
        if (problem) problem.textContent = "";
      } catch (error) {
        if (problem && error.name !== "AbortError") {
          const message = error instanceof TypeError ? "The connection was lost. Trying again…" : error.message;
          fill(problem, withCode(message));
        }
      }
      if (isDone) return;
      await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pauseMs))]);
    }
  })();
  return () => wake();
}

/** Run `work` until it has succeeded once. */
export const retry = (work, signal, problem) => poll((signal) => work(signal).then(() => true), 2000, signal, problem);
