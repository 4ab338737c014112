"""From a checkpoint's layers to packed modules, and back."""
