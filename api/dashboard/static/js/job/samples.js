// What the model wrote at the latest evaluation.

import { h, patch } from "../core/dom.js";
import { whole } from "../core/format.js";
import { jobLink } from "../core/links.js";
import { Tail } from "../core/tail.js";
import { card, table } from "../parts/panels.js";

export function samples({ id }) {
  const [element, tail] = [h("div.slot"), new Tail(`/v1/jobs/${id}/events`, { kind: ["samples"] }, 1)];
  element.hidden = true;

  async function refresh() {
    await tail.readNewer();
    const latest = tail.records.at(-1);
    element.hidden = !latest?.samples; // which others' jobs do not show
    if (element.hidden) return;
    const earlier = h("a", { href: jobLink(id, "events?kind=Samples") }, `After step ${whole(latest.step)}, and earlier`);
    const rows = latest.samples.map(({ prompt, text }, key) => h("tr", { key }, h("td", prompt), h("td.prose", text)));
    patch(element, card("Samples", earlier, table(["Prompt", "Answer"], rows)));
  }

  return { element, refresh };
}
