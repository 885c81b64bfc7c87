"""This machine's devices, processes, ports and addresses, as an agent finds and watches them."""
