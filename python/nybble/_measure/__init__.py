"""How far a packed model is from its original."""
