# Long tasks with no hurry: wait for spot instead of paying for on-demand.
backend: emulator
machine_types: [medium]
max_nodes: 2
fallback: false
max_wait: 6h
