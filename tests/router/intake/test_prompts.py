from itertools import pairwise

import pytest
from tokenizers.processors import TemplateProcessing

from tests.support.models import TOY_EOS, toy_tokenizer, write_description
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import StartError
from warmroute_proto.link.jobs import Sampling
from warmroute_proto.token_ids import unpack_ids
from warmroute_router.intake.prompts import Intake
from warmroute_router.request import Request, SamplingOptions, Truncation
from warmroute_router.tenants import Tenant


def prepare(folder, prompts=("hi",), cache_salt="", **options):
    request = Request(prompts, SamplingOptions(**options), cache_salt=cache_salt)
    return Intake(Checkpoint.open(folder), ("toy",)).prepare(request, [])


def test_unset_fields_take_the_generation_config_and_then_our_defaults(tmp_path):
    folder = write_description(tmp_path, generation={"temperature": 0.6, "top_k": 20, "top_p": None})
    assert prepare(folder, seed=0)[0].sampling == Sampling(128, 0.6, 1.0, 20, 0, (), (TOY_EOS,))
    given = {"seed": 0, "temperature": 0, "top_k": -1, "ignore_eos": True, "stop_token_ids": [9]}
    assert prepare(folder, **given)[0].sampling == Sampling(128, 0, 1.0, 0, 0, (), (9,))


@pytest.mark.parametrize("generation", [{"top_p": 7}, {"temperature": "0.7"}, {"top_k": 2.5}], ids=str)
def test_a_bad_generation_config_is_named_at_start(tmp_path, generation):
    with pytest.raises(StartError, match=f"generation_config.json.*{next(iter(generation))}"):
        prepare(write_description(tmp_path, generation=generation))


def test_each_prompt_gets_its_own_seed_unless_one_is_given(toy_model):
    assert len({prompt.sampling.seed for prompt in prepare(toy_model, ["hi"] * 3)}) == 3
    assert {prompt.sampling.seed for prompt in prepare(toy_model, ["hi"] * 3, seed=4)} == {4}


def test_text_gets_one_bos_and_ids_get_none(tmp_path):
    text, ids = prepare(write_description(tmp_path, tokenizer=toy_tokenizer(adds_bos=True)), ["hi", [7, 8]])
    assert (unpack_ids(text.token_ids).count(0), text.tokens, unpack_ids(ids.token_ids)) == (1, 3, (7, 8))


@pytest.mark.parametrize("template", ["<s> $A </s>", "$A </s> </s>", "$A <s> $A"])
def test_cached_text_gets_the_special_tokens_of_a_full_tokenization(tmp_path, template):
    tokenizer = toy_tokenizer()
    tokenizer.post_processor = TemplateProcessing(single=template, special_tokens=[("<s>", 0), ("</s>", 1)])
    text = "many words " * 200
    prompts = prepare(write_description(tmp_path, tokenizer=tokenizer), [text, text])
    assert [list(unpack_ids(prompt.token_ids)) for prompt in prompts] == [tokenizer.encode(text).ids] * 2


def test_tenants_and_salts_do_not_share_tokenized_text(toy_model):
    intake, used_bytes = Intake(Checkpoint.open(toy_model), ("toy",)), [0]
    ann, bob = Tenant("ann", "ann"), Tenant("bob", "bob")
    for tenant, salt in [(ann, ""), (ann, ""), (bob, ""), (bob, "x")]:
        intake.prepare(Request(["many words " * 200], tenant=tenant, cache_salt=salt), [])
        used_bytes.append(intake.tokenizer._pieces.ids.used_bytes)
    assert [after > before for before, after in pairwise(used_bytes)] == [True, False, True, True]


def test_a_salt_travels_only_as_a_hex_key(toy_model):
    assert prepare(toy_model)[0].cache_key == ""
    assert len(bytes.fromhex(prepare(toy_model, cache_salt="tenant/\0한")[0].cache_key)) == 16


@pytest.mark.parametrize(
    ("truncation", "kept"),
    [
        (Truncation(4), "<s>de</s>"),
        (Truncation(4, keeps_end=False), "<s>ab</s>"),
        (Truncation(1), "</s>"),
        (Truncation(9), "<s>abcde</s>"),
        (Truncation(-1), "<s>abcde</s>"),
    ],
)
def test_truncation_spares_the_tokens_that_the_tokenizer_adds(tmp_path, truncation, kept):
    tokenizer = toy_tokenizer()
    tokenizer.post_processor = TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    intake = Intake(Checkpoint.open(write_description(tmp_path, tokenizer=tokenizer)), ("toy",))
    (prompt,) = intake.prepare(Request(["abcde"], truncation=truncation), [])
    assert intake.detokenize(unpack_ids(prompt.token_ids)) == kept
