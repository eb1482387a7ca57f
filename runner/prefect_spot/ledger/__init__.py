"""History and the bill: jobs, nodes, attempts and events, in SQL. Nodes never open it."""
