"""GPT-2 and Llama, of which each rank builds its own layers and tensor shards."""
