"""The training flow."""
