"""Pictures: how they are read, named and sent, and where they lie among tokens."""
