"""What runs in a plugin's process. Private: `genswap` exports the public names."""
