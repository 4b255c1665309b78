"""GGUF: the language models that llama.cpp runs, and their adapters."""
