"""Memory planning: lifetimes, the planners that turn them into offsets, and an independent verifier."""
