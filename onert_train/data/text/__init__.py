"""Tables of texts, as a model's tokens."""
