"""Federated training with Flower: an app to copy, in fleet/, and a way to run it on one machine."""
