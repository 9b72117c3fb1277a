from tests.support.models import write_description, write_simulated_adapter
from warmroute_workers.config import EngineConfig
from warmroute_workers.downloads import download_files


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
    assert asked == [("a/adapter", False), ("a/new", False), ("a/model", False), ("a/old", False), ("a/old", True)]
