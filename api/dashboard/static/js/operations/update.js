// Asks for a change of the learning rate, the length, the batch size or the mixture.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { isActive } from "../jobs/standing.js";
import { ask } from "../parts/dialogs.js";

const MIXTURE = "data.train";
const SCHEDULES = ["cosine", "linear", "constant", "wsd"];
const LABELS = {
  "train.lr": "Learning rate",
  "train.min_lr": "Lowest rate",
  "train.schedule": "Schedule",
  "train.global_batch_size": "Global batch size",
  "train.warmup_steps": "Warm-up steps",
  "train.decay_steps": "Decay steps",
  "train.steps": "Steps in all",
  "train.epochs": "Epochs in all",
  "train.tokens": "Tokens in all",
  "train.weight_decay": "Weight decay",
  "train.clip_grad_norm": "Clipping norm",
  "train.z_loss": "z-loss",
};
const LENGTHS = ["train.steps", "train.epochs", "train.tokens"];

export async function askToUpdate(job, act) {
  const now = inForce(await get(`/v1/jobs/${job.id}/spec`), job.step + 1);
  const inputs = Object.keys(LABELS).map((field) => [field, inputFor(field, now[field])]);
  const mixture = h("textarea", { rows: 3, spellcheck: "false", placeholder: linesOf(now[MIXTURE]) });
  const step = h("input", { type: "number", min: 1, placeholder: "The next" });

  function action() {
    const typed = inputs.map(([field, input]) => [field, input.value.trim()]).filter(([, text]) => text);
    const set = Object.fromEntries(typed.map(([field, text]) => [field, Number.isFinite(+text) ? +text : text]));
    if (mixture.value.trim()) set[MIXTURE] = sourcesOf(mixture.value);
    if (!Object.keys(set).length) throw new Error("Fill in at least one new value.");
    return act("update", { set, at_step: step.value ? step.valueAsNumber : null, resume: job.state === "cancelled" });
  }

  ask({
    title: `Update ${job.name}`,
    text: "What you leave empty stays as it is. Earlier steps never change, and each source goes on where it stopped.",
    fields: h(
      "div.fields",
      inputs.map(([field, input]) => h("label", LABELS[field], input)),
      h("label.whole", "Mixture: a path and its weight on each line", mixture),
      h("label", "From step", step),
    ),
    confirm: isActive(job) || job.state === "suspended" ? "Update the job" : "Update and train again",
    dismiss: "Keep it as it is",
    action,
    success: `Job ${job.name} is being updated.`,
  });
}

function inputFor(field, value) {
  if (field !== "train.schedule") return h("input", { placeholder: value, autocomplete: "off" });
  return h("select", h("option", { value: "" }, `As now (${value})`), SCHEDULES.map((name) => h("option", name)));
}

function inForce(spec, step) {
  const values = Object.fromEntries(Object.entries(spec.train).map(([name, value]) => [`train.${name}`, value]));
  values[MIXTURE] = spec.data.train;
  for (const { set } of spec.changes.filter((change) => change.at_step <= step)) {
    if (LENGTHS.some((field) => set[field])) for (const field of LENGTHS) values[field] = null;
    Object.assign(values, set);
  }
  return values;
}

function linesOf(sources) {
  return [sources].flat().map((source) => `${source.path ?? source} ${source.weight ?? ""}`.trim()).join("\n");
}

function sourcesOf(text) {
  const lines = text.split("\n").map((line) => line.trim());
  return lines.filter(Boolean).map((line) => {
    const [, path, weight] = /^(.*\S)\s+(\S+)$/.exec(line) ?? [];
    return Number.isFinite(+weight) ? { path, weight: +weight } : line;
  });
}
