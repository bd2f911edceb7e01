// Building the page. Strings only ever become text nodes.

export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  // A page translator must leave commands, output and file names as they are.
  if (tag === "code" || tag === "pre") element.translate = false;
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const drawnFrom = new WeakMap();

/** Fill only if `facts` changed, so that a refresh takes neither focus nor selection. */
export function refill(element, facts, render) {
  const key = JSON.stringify(facts);
  if (drawnFrom.get(element) === key) return;
  drawnFrom.set(element, key);
  const controls = () => [...element.querySelectorAll("a, button")];
  const { activeElement } = document;
  const place = controls().indexOf(activeElement);
  fill(element, render());
  if (place < 0) return;
  // Someone at the keyboard stays on the same link, or else at the same place.
  const twin = activeElement.href && controls().find((control) => control.href === activeElement.href);
  (twin || controls()[place])?.focus({ preventScroll: true });
}

export const button = (label, onclick, kind = "") => h(`button${kind}`, { type: "button", onclick }, label);

let fieldCount = 0;

/** `hint` is text or an element. It describes the control, and is no part of its name. */
export function field(label, control, hint) {
  control.id = `field-${(fieldCount += 1)}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h(
    "div.field",
    h("label", { for: control.id }, label),
    control,
    hint && h("small", { id: `${control.id}-hint` }, hint),
  );
}

/** Outlast's own messages put commands between backticks. `show` draws each piece of the text. */
export const withCode = (text, show = String) =>
  text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", show(part)) : show(part)));

export const problemLine = () => h("p.problem", { role: "alert" });

/** A handler that runs one at a time, and shows its failure in `problem`. */
export function guarded(problem, work) {
  let busy = false;
  return async (event) => {
    event?.preventDefault();
    if (busy) return;
    const target = event?.currentTarget;
    busy = true;
    target?.setAttribute?.("aria-busy", "true");
    problem.textContent = "";
    try {
      await work(event);
    } catch (error) {
      if (error.name !== "AbortError") fill(problem, withCode(error.message));
    } finally {
      busy = false;
      target?.removeAttribute?.("aria-busy");
    }
  };
}

/** A `details` whose content is made when it is first opened. */
export function lazy(summary, load, open = false) {
  const [body, problem] = [h("div"), problemLine()];
  const show = guarded(problem, async () => fill(body, await load()));
  const ontoggle = () => details.open && !body.hasChildNodes() && show();
  const details = h("details", { ontoggle, open }, h("summary", summary), body, problem);
  return details;
}

/** `fields` is given a signal that aborts when the dialog closes. */
export function dialog(title, fields, label, submit, kind = "") {
  const [problem, closing] = [problemLine(), new AbortController()];
  const onsubmit = guarded(problem, async () => {
    await submit();
    box.close();
  });
  const onclose = () => {
    closing.abort();
    box.remove();
  };
  const back = button("Back", () => box.close());
  // Enter opens the dialog too, so one key press too many must not do what cannot be undone.
  back.autofocus = kind === ".destroys";
  const actions = h("div.actions", h(`button.primary${kind}`, label), back);
  const box = h(
    "dialog",
    { "aria-label": title, onclose },
    h("form", { onsubmit }, h("h2", title), fields(closing.signal), problem, actions),
  );
  document.querySelector("main").append(box);
  box.showModal();
}

/** A browser cannot point at a bad value inside a closed `details`, and would refuse the form in silence. */
export function revealInvalid({ target }) {
  target.closest("details")?.setAttribute("open", "");
  const problem = target.labels[0] && target.form?.querySelector(":scope > .problem");
  if (problem) problem.textContent = `${target.labels[0].textContent}: ${target.validationMessage}`;
}

export function submitOnCtrlEnter(event) {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form.requestSubmit();
}
