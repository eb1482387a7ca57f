"""Where prefect-spot buys its nodes."""
