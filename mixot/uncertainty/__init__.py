"""How sure a fit is, from its derivatives in the weights of the rows."""
