"""Work that needs torch, in subprocesses, so that the dashboard neither imports it nor waits for it."""
