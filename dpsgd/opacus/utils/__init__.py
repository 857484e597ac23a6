"""The helpers that Opacus keeps under this name."""
