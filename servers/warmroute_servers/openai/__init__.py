"""Any other server with OpenAI's API, such as llama.cpp's."""
