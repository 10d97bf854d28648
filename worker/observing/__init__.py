"""Lets the usual tools see into a worker: OpenTelemetry, pdb and coverage."""
