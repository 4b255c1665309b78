"""The `chat` task: LoRA on a language model."""
