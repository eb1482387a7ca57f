"""What runs inside a task to keep its progress: the checkpointed loop and the rules for saving."""
