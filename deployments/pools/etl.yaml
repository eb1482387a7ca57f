# Short tasks that checkpoint: the cheapest spot will do.
backend: emulator
machine_types: [small, medium]
max_nodes: 2
