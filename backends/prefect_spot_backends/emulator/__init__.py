"""A spot market on this machine. Each node is real processes with their own folder, and is really killed."""
