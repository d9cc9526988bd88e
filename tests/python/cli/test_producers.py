"""One layer of each export that the real quantisers wrote, against their own values."""

import json

import pytest
from producer_exports import PAGE, check, current_page, extract, schemes

from nibble.checkpoint import Model

LAYER = "model.layers.0.self_attn.k_proj"


@pytest.mark.parametrize(("tool", "scheme"), list(schemes()))
def test_an_export_is_read_as_its_tool_reads_it_or_is_refused(tmp_path, tool, scheme):
    export = extract(tool, scheme, tmp_path)
    check(export)

    config = json.loads((export / "config.json").read_text())
    config["quantization_config"]["mystery"] = True
    (export / "config.json").write_text(json.dumps(config))
    with Model(export) as model:
        assert "mystery" in model.info(LAYER).unsupported


def test_the_table_is_current():
    assert PAGE.read_text() == current_page(), "run `make test-producers`"
