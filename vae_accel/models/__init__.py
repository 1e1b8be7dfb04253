"""Decoder families: their networks, configs and checkpoints."""
