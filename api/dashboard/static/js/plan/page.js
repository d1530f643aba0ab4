// Ranks the layouts of a spec, on this cluster or on one that is named.

import { post, withQuery } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import * as drafts from "../core/drafts.js";
import { maySubmit } from "../core/rights.js";
import { setTitle } from "../frame.js";
import { card } from "../parts/panels.js";
import { failure, loading, nothing, notice } from "../parts/placeholders.js";
import { editor } from "../submit/editor.js";
import { reportCards } from "./report.js";

const EXAMPLE = `model: Qwen/Qwen2.5-7B  # only its config.json is read
data:
  seq_len: 4096
train:
  global_batch_size: 1024
`;
const TERMS = [
  ["cluster", "Cluster", "This one, or 16x8:h100-80gb"],
  ["tokens", "Token budget", "Such as 15T"],
  ["price", "Dollars a device-hour", "A usual price"],
  ["network_gbps", "Network of a node, in Gbit/s", "The usual for its GPUs"],
];
const RETRY_MS = 2000;

export function planPage({ signal }) {
  setTitle("Plan a job");
  if (!maySubmit()) return { element: nothing("A viewer cannot plan jobs", "Ask an admin for the role of user.") };
  const [staleness, result] = [h("div", { role: "status" }), h("div.stack", { id: "verdict" })];
  const question = drafts.read("plan") ?? { text: EXAMPLE, terms: {} };
  const spec = editor({ changed: (text) => edited((question.text = text)), submitted: ask });
  let [newest, answered] = [0, null];

  function edited() {
    drafts.keep("plan", question);
    const isStale = answered !== null && answered !== JSON.stringify(question);
    result.classList.toggle("stale", isStale);
    patch(staleness, isStale && notice("warn", "These layouts are for what was here before. Rank them again."));
  }

  async function ask(event) {
    event?.preventDefault();
    const [number, asked] = [++newest, JSON.stringify(question)];
    answered = null;
    patch(result, loading());
    spec.pointAt();
    try {
      const headers = { "Content-Type": "application/yaml" };
      const report = await post(withQuery("/v1/plan", question.terms), { body: question.text, headers });
      if (number !== newest) return;
      const show = (chosen) => patch(result, reportCards(report, chosen, show));
      show(0);
      answered = asked;
    } catch (error) {
      if (number !== newest) return;
      patch(result, failure(error));
      spec.pointAt(error.message);
      if (error.isOutage) setTimeout(() => number === newest && !signal.aborted && ask(), RETRY_MS);
    }
    edited();
  }

  function field([name, label, placeholder]) {
    const oninput = ({ target }) => edited((question.terms[name] = target.value.trim()));
    return h("label", label, h("input", { placeholder, value: question.terms[name], spellcheck: "false", oninput }));
  }

  spec.replace(question.text);
  const button = h("p", h("button.button.primary", "Rank layouts"));
  const form = h("form.stack", { onsubmit: ask }, h("div.fields", TERMS.map(field)), button);
  const left = h("section.card.flush.short-editor", h("header", h("h2", "Spec")), spec.element);
  const columns = h("div.columns", left, card("Cluster and budget", null, form));
  return { element: h("div.stack", h("div.heading", h("h1", "Plan a job")), columns, staleness, result) };
}
