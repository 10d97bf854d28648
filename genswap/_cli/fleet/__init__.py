"""The commands that take several `--endpoint`. They talk to each supervisor directly."""
