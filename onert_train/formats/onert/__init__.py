"""onert's checkpoints, and its Circle+ settings."""
