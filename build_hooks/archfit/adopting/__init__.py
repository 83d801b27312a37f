"""Other people's packages: built unchanged, installed by pip, shared through a store."""
