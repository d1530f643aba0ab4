"""What Axolotl minimises, and how it judges a run."""

from everstep.service.importers.fragment import Fragment
from everstep.service.importers.source import Setting, Source

_KD_PLUGIN = "axolotl.integrations.kd.KDPlugin"
# The only values with which Axolotl's loss is Everstep's.
_PLAIN_PREFERENCES = {"kto_desirable_weight": 1, "kto_undesirable_weight": 1}
_PLAIN_DISTILLATION = {"kd_ce_alpha": 0, "kd_alpha": 1, "kd_temperature": 1, "kd_beta": 0}


def import_objective(source: Source, fragment: Fragment) -> None:
    if (kind := source.get("rl")) and kind.word() in ("dpo", "kto"):
        fragment.put("train.objective", kind.word(), kind)
        for name in ("dpo_beta", "rl_beta", "trl.beta"):
            fragment.carry("train.beta", source.get(name), Setting.number)
        _check_is_plain(source, _PLAIN_PREFERENCES, "Desirable and undesirable answers weigh the same.")
    elif (switch := source.get("kd_trainer")) and switch.flag():
        _distillation(source, fragment, switch)
    else:  # or records that also have `chosen` and `rejected` would make it DPO
        fragment.put("train.objective", "next_token")
    _best_step(source, fragment)


def _distillation(source: Source, fragment: Fragment, switch: Setting) -> None:
    fragment.put("train.objective", "distill")
    switch.approximate("Add train.teacher. Everstep runs the teacher itself, and uses all of its probabilities.")
    _check_is_plain(source, _PLAIN_DISTILLATION, "Everstep distills by KL(teacher || student) alone, at temperature 1.")
    for setting in source.settings:
        is_of_data = setting.name.startswith("datasets[") and setting.name.endswith((".logprobs_field", ".temperature"))
        if is_of_data or setting.name.startswith(("kd_online_", "kd_normalize_topk")):
            setting.leave("The teacher in train.teacher takes its place.")
    if (plugins := source.get("plugins")) and _KD_PLUGIN in (names := [one.text() for one in plugins.items()]):
        plugins.value = [name for name in names if name != _KD_PLUGIN]


def _check_is_plain(source: Source, plain: dict[str, int], why: str) -> None:
    for name, value in plain.items():
        if (setting := source.get(name)) and setting.number() == value:
            setting.is_carried = True
        elif setting:
            setting.refuse(why)


def _best_step(source: Source, fragment: Fragment) -> None:
    if (patience := source.get("early_stopping_patience")) and not patience.is_off:
        fragment.put("train.early_stopping.patience", patience.count(), patience)
    if (best := source.get("load_best_model_at_end")) and best.flag():
        fragment.put("checkpoint.keep_best", True)
        best.approximate("model/ holds the last step. `everstep export OUTPUT DEST --step best` gives the best.")
    if (metric := source.get("metric_for_best_model")) and metric.word() in ("loss", "eval_loss"):
        metric.is_carried = True
