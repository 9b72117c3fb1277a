import pytest

from tests.support.models import write_description, write_simulated_adapter
from warmroute_proto.errors import StartError
from warmroute_workers.config import EngineConfig
from warmroute_workers.loading import load_engine
from warmroute_workers.model_files.downloads import download_files


def test_everything_with_a_hub_name_is_fetched_and_a_head_as_a_pickle_only_if_it_must_be(tmp_path, monkeypatch):
    model = write_description(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").touch()
    hub = {
        "a/adapter": write_simulated_adapter(tmp_path / "adapter"),
        "a/old": tmp_path,
        "a/new": model,
        "a/model": model,
    }
    asked = []

    def download(name, allow_patterns, **_):
        asked.append((name, "pytorch_model*.bin" in allow_patterns))
        return hub[name]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    download_files(EngineConfig("a/model", adapters=(("x", "a/adapter"),), draft="a/new"))
    download_files(EngineConfig(model, draft="a/old"))
    assert set(asked) == {(name, False) for name in hub} | {("a/old", True)}


@pytest.mark.parametrize("start", [download_files, load_engine])
@pytest.mark.parametrize(
    ("config", "settings", "named"),
    [
        ({"model_type": "jamba", "layer_types": ["mamba"]}, {}, "model type 'jamba' is not supported"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"]}, {}, "'chunked_attention' is not supported"),
        ({"model_type": "qwen3_next", "num_hidden_layers": 4}, {"hash_unit_tokens": 5}, "--hash-unit 5 must divide"),
    ],
)
def test_what_cannot_run_is_refused_before_weights_are_fetched(start, config, settings, named, tmp_path, monkeypatch):
    def download(name, allow_patterns, **_):
        assert not any("safetensors" in pattern for pattern in allow_patterns)
        return write_description(tmp_path, **config)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(StartError, match=named):
        start(EngineConfig("a/model", draft="a/head", **settings))
