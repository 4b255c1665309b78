"""Anomaly detection: an autoencoder learns normal data, and rebuilds anything else badly."""
