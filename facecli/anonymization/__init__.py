"""Anonymization (`blur-faces`): deciding which faces stay visible, masking the others, and writing the copies."""
