"""The state machines with which Hypothesis drives the simulation. Each adds to `Swapping`."""
