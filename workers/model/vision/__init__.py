"""Vision-language models: how each kind reads pictures, and pictures among packed tokens."""
