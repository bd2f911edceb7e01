// Controls that starting, resuming and forking share.

import { address, get } from "./api.js";
import { field, fill, h } from "./dom.js";
import { poll } from "./poll.js";

const MAX_ATTEMPTS = 16;
const LIMITS = {
  turns: ["Model replies", 1],
  tokens: ["Tokens", 1],
  seconds: ["Seconds at work", "any"],
  cost: ["Cost", "any"],
};

/** The agents that workers serve. With `unchanged`, that is the first choice, and stands for no agent. */
export function agentField(draft, signal, unchanged) {
  const [select, hint] = [h("select"), h("span")];
  let agents = [];
  const describe = () => fill(hint, agents.find(({ name }) => name === select.value)?.description);

  /** An earlier choice stays on offer while no worker lists it, so that the form never changes it in silence. */
  function draw() {
    const chosen = draft.get("agent");
    const none = unchanged ?? (!agents.length && "The worker's first");
    const all = chosen && !agents.some(({ name }) => name === chosen) ? [{ name: chosen }, ...agents] : agents;
    const option = ({ name, description }) =>
      h(
        "option",
        { value: name, selected: name === chosen },
        description ? `${name} – ${description.slice(0, 80)}` : name,
      );
    fill(select, none && h("option", { value: "" }, none), all.map(option));
    describe();
  }

  select.addEventListener("input", () => {
    draft.set("agent", select.value);
    describe();
  });
  draw();
  poll(
    async (signal) => {
      agents = await get(address("agents"), signal);
      if (!agents.length) return void fill(hint, "No worker is running, so there are no agents to choose from.");
      draw();
      return true;
    },
    4000,
    signal,
    null,
  );
  return {
    element: field("Agent", select, hint),
    value: () => select.value || null,
    hasVerify: () => Boolean(agents.find(({ name }) => name === select.value)?.has_verify),
    reset() {
      draft.set("agent", undefined);
      draw();
    },
  };
}

export function checkFields(draft) {
  const verify = draft.bind("verify", h("input", { spellcheck: "false", autocapitalize: "off" }));
  const attempts = draft.bind("attempts", h("input", { type: "number", min: 1, max: MAX_ATTEMPTS, placeholder: 1 }));
  return {
    elements: [
      field("Verify command", verify, "It must pass before the task may complete."),
      field("Attempts", attempts, "They run side by side, and the first that passes is kept."),
    ],
    isFilled: () => Boolean(verify.value || attempts.value),
    value: () => ({ verify: verify.value.trim() || undefined, attempts: attempts.valueAsNumber || undefined }),
  };
}

export function limitFields(draft) {
  const inputs = Object.entries(LIMITS).map(([name, [, step]]) => [
    name,
    draft.bind(name, h("input", { type: "number", min: step === 1 ? 1 : 0.0001, step })),
  ]);
  return {
    element: h(
      "fieldset.limits",
      h("legend", "Limits"),
      inputs.map(([name, input]) => field(LIMITS[name][0], input)),
    ),
    inputs: Object.fromEntries(inputs),
    value() {
      const given = inputs.filter(([, input]) => input.value).map(([name, input]) => [name, input.valueAsNumber]);
      return given.length ? Object.fromEntries(given) : null;
    },
  };
}
