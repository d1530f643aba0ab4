"""Where an export has its adapter, and what cannot load it. Clients use this, so it needs no numpy."""

import json

from everstep.workers.storage.path import StoragePath

ADAPTER = "adapter"
SETTINGS = f"{ADAPTER}/adapter_config.json"
NOT_FOR_VLLM = (
    "vLLM refuses an adapter that has modules_to_save, as model.lora.train_modules makes this one. "
    f"Serve the merged model instead. PEFT loads {ADAPTER}/ as it is."
)


def notes_on_adapter(export: StoragePath) -> list[str]:
    has_whole_modules = (export / SETTINGS).status() and json.loads((export / SETTINGS).read_bytes())["modules_to_save"]
    return [NOT_FOR_VLLM] if has_whole_modules else []
