"""The `vae-accel` commands."""
