import pytest

from warmroute_index.store import IndexStore


@pytest.fixture
async def open_store(redis_server):
    stores = []

    def open_store(cluster="test", kind=IndexStore, **settings):
        stores.append(kind(redis_server.url, cluster, **settings))
        return stores[-1]

    yield open_store
    for store in stores:
        await store.close()


@pytest.fixture
def store(open_store):
    return open_store()
