"""Changes a model before it trains: new heads, and LoRA."""
