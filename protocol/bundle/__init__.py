"""The bundle format: which files count, the IDs that they hash to, and `genswap.toml`."""
