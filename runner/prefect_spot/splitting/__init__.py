"""Ready ways to split work: `sharded_map` for many small items, and `command` for any program."""
