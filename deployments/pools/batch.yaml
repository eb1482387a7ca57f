# Many independent programs: spread over zones, so that one shortage does not stop them all.
backend: emulator
machine_types: [small]
strategy: balanced
max_nodes: 2
