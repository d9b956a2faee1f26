"""How many runs of one program share the cores, the devices and the hosts."""
