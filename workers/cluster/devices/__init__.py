"""What runs in the process that owns a device."""
