"""Point estimates for hierarchies of groups."""
