import json

import pytest

from export_kit import quick_run, save_base
from training_kit import SUMS


@pytest.fixture(scope="package")
def run(tmp_path_factory):
    """Its folder, data and system prompt hold words that must never be published."""
    home = tmp_path_factory.mktemp("homefolder")
    data = home / "patients.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in SUMS[:16]))
    base = save_base(home / "base")
    for name, key in (("config", "_name_or_path"), ("tokenizer_config", "name_or_path")):
        file = base / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {key: str(base)}))
    return quick_run(base, home / "run", data, system="Say swordfish.", eval=0.25)
