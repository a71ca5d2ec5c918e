"""A run's model as merged safetensors or as GGUF, compared with the trained one."""
