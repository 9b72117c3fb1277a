"""Adapters' files and digests, on a simulated engine."""

import json

import pytest

from tests.support.engines import Driver
from tests.support.models import write_simulated_adapter
from warmroute_index.hashing import chain, packed_encoding
from warmroute_proto.errors import StartError
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.config import EngineConfig
from warmroute_workers.loading import load_engine
from warmroute_workers.model_files.adapters import SETTINGS_FILE, WEIGHTS_FILE, open_adapters


def test_the_digest_and_not_the_name_decides_hashes_hits_and_tokens(toy_model, tmp_path):
    seeds = {"a": 0, "b": 1, "copy of a": 0}
    adapters = tuple((name, write_simulated_adapter(tmp_path / name, seed)) for name, seed in seeds.items())
    driver = Driver(load_engine(EngineConfig(toy_model, simulated=True, adapters=adapters)).core)
    a, b, copy, base = (driver.run([5] * 20, 3, adapter=name, cache_key="k") for name in (*seeds, ""))
    assert [result.cached_tokens for result in (a, b, copy, base)] == [0, 0, 16, 0]
    assert a.token_ids == copy.token_ids
    assert len({tuple(result.token_ids) for result in (a, b, base)}) == 3
    encoding = packed_encoding(adapter=driver.core.adapters[0].digest, cache_key="k")
    assert list(driver.events[0].digests) == chain(pack_ids([5] * 20), encoding, 16)


def test_the_digest_covers_the_settings_but_not_how_they_were_saved(tmp_path):
    folder = write_simulated_adapter(tmp_path)

    def digest(**settings):
        (tmp_path / SETTINGS_FILE).write_text(json.dumps({"lora_alpha": 8, "target_modules": ["q", "v"], **settings}))
        return open_adapters([("a", folder)])[0].digest

    assert digest() == digest(target_modules=["v", "q"], base_model_name_or_path="/elsewhere")
    assert digest() != digest(lora_alpha=16)


@pytest.mark.parametrize(
    ("file_name", "content", "named"),
    [
        (SETTINGS_FILE, None, "has no adapter_config.json"),
        (WEIGHTS_FILE, None, "has no adapter_model.safetensors"),
        (SETTINGS_FILE, "{", "cannot read adapter_config.json"),
        (SETTINGS_FILE, "[]", "JSON object"),
    ],
)
def test_missing_and_damaged_files_are_named(file_name, content, named, tmp_path):
    folder = write_simulated_adapter(tmp_path)
    (tmp_path / file_name).unlink()
    if content:
        (tmp_path / file_name).write_text(content)
    with pytest.raises(StartError, match=f"adapter 'a': .*{named}"):
        open_adapters([("a", folder)])


def test_bad_names_and_folders_are_refused(tmp_path):
    folder = write_simulated_adapter(tmp_path)
    for sources, named in (
        ([("a", folder), ("a", folder)], "'a' is given twice"),
        ([("", folder)], "needs a name"),
        ([("a", f"{folder}/absent")], "does not exist"),
    ):
        with pytest.raises(StartError, match=named):
            open_adapters(sources)


def test_a_folder_under_an_unknown_users_home_is_named():
    with pytest.raises(StartError, match="'~nobody-at-all/x' does not exist"):
        open_adapters([("x", "~nobody-at-all/x")])
