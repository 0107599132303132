"""What the service, its clients, the agent and the ranks say to each other."""
