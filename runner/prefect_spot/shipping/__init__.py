"""How functions, values and project code get to a node and back, and how they are told apart."""
