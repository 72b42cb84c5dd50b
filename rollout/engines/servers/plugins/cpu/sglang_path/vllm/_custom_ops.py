"""SGLang imports this module of vLLM on hardware that it does not recognise."""

import torch

rotary_embedding = None  # Imported, and never called on this path.
torch.cuda.synchronize = lambda device=None: None  # Otherwise releasing memory ends the server.
