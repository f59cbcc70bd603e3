"""How the model in `hub_repo/` is made."""
