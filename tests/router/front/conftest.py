import openai
import pytest

from tests.support.chat import write_chat_model


@pytest.fixture
async def connect(cluster):
    clients = []

    def connect():
        url = cluster.routers[0].running.http_url + "/v1"
        clients.append(openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0))
        return clients[-1]

    yield connect
    for client in clients:
        await client.close()


@pytest.fixture
def chat_tokenizer(cluster, tmp_path):
    """Makes the cluster's model a chat model."""
    cluster.model, tokenizer = write_chat_model(tmp_path, max_position_embeddings=4096)
    return tokenizer
