# Two small nodes on the emulator, by AWS's rules, where a second is a minute.
name: emulator
backend: emulator
zones: [zone-a, zone-b]
machine_types: [small]
max_nodes: 2
options:
  profile: aws
  speed: 60
  notice: 10s
