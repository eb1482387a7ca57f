"""The job's channel: messages between the flow process and its nodes, over Dask with mutual TLS."""
