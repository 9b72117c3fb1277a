"""A body that is skimmed, and then decoded item by item, must equal one that msgspec decodes whole."""

import msgspec

from tests.support.fuzzing import JSON_SPLINTERS, any_spelling, any_value, spoilt
from warmroute_router.apis import skimming
from warmroute_router.apis.fields import HttpError
from warmroute_router.apis.skimming import decode_item, skim_object, skimmed_items, with_items_decoded

REFUSED = object()


def item_by_item(fields):
    return fields | {name: [decode_item(bytes(i)) for i in items] for name, items in skimmed_items(fields).items()}


def test_skimming(cases, monkeypatch):
    monkeypatch.setattr(skimming, "_LEAST_BYTES", 0)
    for rng in cases:
        names = rng.sample([*skimming.ITEM_FIELDS, "model", "metadata"], k=rng.randrange(5))
        body = spoilt(rng, any_spelling(rng, {name: any_value(rng, 3) for name in names}), JSON_SPLINTERS)
        try:
            expected = msgspec.json.decode(body, type=dict)
        except ValueError:
            expected = REFUSED
        try:
            ours = rng.choice([with_items_decoded, item_by_item])(skim_object(body))
        except HttpError:
            ours = REFUSED
        assert repr(ours) == repr(expected), body
