"""A launcher's hosts: their agents, the connections to them, and the event loop that serves those."""
