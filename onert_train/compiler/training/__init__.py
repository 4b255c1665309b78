"""Chooses the weights, and adds the loss, the backward pass and the update."""
