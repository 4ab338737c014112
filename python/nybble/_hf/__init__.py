"""Loading and saving models, with Transformers and PEFT."""
