"""The queue as it is kept on each machine: tickets, their order, and who holds the devices."""
