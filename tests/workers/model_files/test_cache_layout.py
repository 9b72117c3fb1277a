import pytest

from tests.support.models import write_description
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import StartError
from warmroute_workers.config import EngineConfig
from warmroute_workers.loading import load_engine
from warmroute_workers.model_files.cache_layout import plan_cache


@pytest.fixture
def plan(tmp_path):
    def plan(model, **engine):
        return plan_cache(Checkpoint.open(write_description(tmp_path, **model)), EngineConfig("", **engine))

    return plan


@pytest.mark.parametrize(
    "model",
    [
        {"model_type": "gemma3_text"},
        {"model_type": "gemma3_text", "sliding_window_pattern": 3, "sliding_window": 20},
        {"model_type": "gpt_oss"},
        {"model_type": "qwen3_next"},
        {"model_type": "qwen3_next", "full_attention_interval": 3},
        {"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 2},
        {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
        {"model_type": "qwen2_moe", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 5},
    ],
    ids=str,
)
def test_a_config_without_a_list_of_layers_is_read_as_transformers_reads_it(plan, model):
    from transformers import AutoConfig

    theirs, ours = AutoConfig.for_model(**model, num_hidden_layers=12), plan({**model, "num_hidden_layers": 12})
    names = {"full": "full_attention", "sliding_window": "sliding_attention", "recurrent": "linear_attention"}
    assert [names[ours.layout.groups[number].kind] for number in ours.layer_groups] == theirs.layer_types
    assert all(group.window_tokens == theirs.sliding_window for group in ours.layout.groups if group.window_tokens)


def test_the_block_size_is_used_as_given(plan):
    layout = plan({"model_type": "qwen3_next", "num_hidden_layers": 4}, block_tokens=6, hash_unit_tokens=3).layout
    assert ([group.block_tokens for group in layout.groups], layout.alignment_tokens) == ([6, 6], 3)


def test_a_hash_unit_that_can_have_no_effect_is_named(tmp_path, caplog):
    model = write_description(tmp_path, model_type="gpt_oss", num_hidden_layers=4)
    assert load_engine(EngineConfig(model, simulated=True, hash_unit_tokens=4)).core.cache.layout.hash_unit_tokens == 16
    assert "--hash-unit 4 is not used" in caplog.text


@pytest.mark.parametrize(
    ("model", "engine", "message"),
    [
        ({"layer_types": ["full_attention", "chunked_attention"]}, {}, "layer type 'chunked_attention' is not"),
        ({"model_type": "qwen3_next", "layer_types": ["linear_attention"]}, {}, "only linear_attention layers"),
        ({"model_type": "gpt_oss", "sliding_window": None}, {}, "sliding_window must be 2 or more, not None"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": "LLG"}, {}, "sliding_window_pattern .* not 'LLG'"),
        ({}, {"hash_unit_tokens": 5}, "--hash-unit 5 must divide --block-size 16"),
    ],
)
def test_what_cannot_be_cached_is_refused_by_name(plan, model, engine, message):
    with pytest.raises(StartError, match=message):
        plan(model, **engine)
