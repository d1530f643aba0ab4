// The rows of a batch that made a spike.

import { askToRollBack } from "../operations/rollback.js";
import { h } from "../core/dom.js";
import { count, precise } from "../core/format.js";
import { maySteer } from "../core/rights.js";
import { attempt } from "../parts/toasts.js";

export function spikeDetails({ step, batch, action, rows = [] }, job, changed) {
  const onclick = () => attempt(() => askToRollBack(job, changed, { latest: step - 1, batch }));
  const item = ({ row, loss, documents, text }) =>
    h("li", h("strong", `Row ${row}, loss ${precise(loss)}`), h("small", documents.join(", ")), h("pre", text));
  return rows.length > 0 && h(
    "details.spike",
    h("summary", `Its worst ${count(rows.length, "row")}`),
    h("ul", rows.map(item)),
    maySteer(job) && action !== "skip" && h("button.button.small", { onclick }, "Roll back and skip this batch"),
  );
}
