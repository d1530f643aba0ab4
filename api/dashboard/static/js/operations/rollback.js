// Asks which checkpoint to go back to, and which batches to leave out.

import { getAll, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { ago, whole } from "../core/format.js";
import { ask } from "../parts/dialogs.js";

/** It offers the newest checkpoint up to step `latest`, and to skip `batch`. */
export async function askToRollBack(job, changed, { latest = Infinity, batch } = {}) {
  const checkpoints = (await getAll(`/v1/jobs/${job.id}/checkpoints`)).filter((one) => !one.abandoned).toReversed();
  const resume = job.state === "cancelled";
  const offered = checkpoints.find(({ step }) => step <= latest)?.step;
  const option = ({ step, time }) =>
    h("option", { value: step, selected: step === offered }, `Step ${whole(step)}${time ? `, ${ago(time)}` : ""}`);
  const start = h("option", { value: 0, selected: offered === undefined }, "The start");
  const target = h("select", checkpoints.map(option), start);
  const skip = h("input", { value: batch, placeholder: "Such as 120-140, 155", autocomplete: "off" });
  const unskip = h("input", { placeholder: "None", autocomplete: "off" });

  function action() {
    const ranges = { skip: rangesOf(skip.value), unskip: rangesOf(unskip.value) };
    const body = JSON.stringify({ to_step: Number(target.value), ...ranges, resume });
    return post(`/v1/jobs/${job.id}/rollback`, { body }).then(changed);
  }

  ask({
    title: `Roll back ${job.name}?`,
    text: "The steps after the checkpoint are set aside for good, and the job trains on from it.",
    fields: h(
      "div.fields",
      h("label", "Back to", target),
      h("label", "Batches to skip", skip),
      h("label", "Skipped batches to train after all", unskip),
    ),
    confirm: resume ? "Roll back and train again" : "Roll the job back",
    dismiss: "Keep its steps",
    isHarmful: true,
    action,
    success: `Job ${job.name} is being rolled back.`,
  });
}

function rangesOf(text) {
  const parts = text.split(",").map((part) => part.trim());
  return parts.filter(Boolean).map((part) => {
    const [, first, last = first] = /^([1-9]\d*)(?:\s*[-–]\s*([1-9]\d*))?$/.exec(part) ?? [];
    if (!first) throw new Error(`"${part}" is no range of batches. Write it as 120-140.`);
    return [Number(first), Number(last)];
  });
}
