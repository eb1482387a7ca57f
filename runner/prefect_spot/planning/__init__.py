"""Every decision about nodes and tasks: events in, actions out, with no I/O and no clock."""
