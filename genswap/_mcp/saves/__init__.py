"""From a save to its swap: noticing it, building it, deploying it, and having calls wait for it."""
