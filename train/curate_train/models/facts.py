"""What tells one saved model from another, for the stages that run one."""

from pathlib import Path
from typing import Any

from curate.models import loading
from curate.models.loading import Model, ModelName
from curate_train.adapters import files


def model_facts(name: ModelName) -> dict[str, Any]:
    """Of a model, or of an adapter and its base. Loads no weights."""
    folder = Path(name).expanduser()
    if not (folder / files.CONFIG).is_file() or (folder / "config.json").is_file():
        return Model(name, "AutoModel").facts()
    base = files.read_options(folder).get("base_model_name_or_path")
    return {"adapter_sha256": loading._folder_hash(folder), **(Model(base, "AutoModel").facts() if base else {})}
