// Numbers, sizes and times, as people read them.

import { h } from "./dom.js";
import { about } from "./session.js";

const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
];

export const number = (value) => value.toLocaleString("en");

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** A small cost keeps two digits, so that it never reads as free. */
export function money(cost) {
  const digits = cost > 0 && cost < 0.1 ? { minimumSignificantDigits: 2, maximumSignificantDigits: 2 } : {};
  return cost.toLocaleString("en", { style: "currency", currency: about.currency, ...digits });
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const unitOf = (seconds) => UNITS.find(([length]) => seconds >= length) ?? UNITS.at(-1);

export function duration(seconds) {
  const [length, unit] = unitOf(seconds);
  return `${+(seconds / length).toFixed(1)} ${unit}`;
}

export function age(at) {
  const seconds = (Date.now() - new Date(at)) / 1000;
  const [length, unit] = unitOf(seconds);
  return seconds < 60 ? "just now" : `${Math.floor(seconds / length)} ${unit} ago`;
}

function clock(date) {
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString([], { ...day, hour: "numeric", minute: "2-digit" });
}

export const time = (at, show = clock) =>
  h("time", { datetime: at, title: new Date(at).toLocaleString() }, show(new Date(at)));
