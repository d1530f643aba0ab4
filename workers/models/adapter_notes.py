"""Where an export has its adapter, and what cannot load it. Clients use this, so it needs no numpy."""

import json

from everstep.workers.storage.path import StoragePath

ADAPTER = "adapter"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
NOT_FOR_VLLM = (
    "vLLM refuses an adapter that has modules_to_save, as this one does for the modules that it trains in full. "
    "Serve the merged model instead. PEFT loads the adapter as it is."
)


def notes_on_adapter(export: StoragePath) -> list[str]:
    found = (file for file in (export / ADAPTER / ADAPTER_CONFIG, export / ADAPTER_CONFIG) if file.status())
    return [NOT_FOR_VLLM for file in found if json.loads(file.read_bytes())["modules_to_save"]]
