"""Ray: starting it, placing pools of devices, and calling the objects that they host."""
