"""What runs on a training node: the agent, the watchdog, the probe and the trainer."""
