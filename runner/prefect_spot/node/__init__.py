"""The node program: one process that keeps the lease and the notice, and a child process per task."""
