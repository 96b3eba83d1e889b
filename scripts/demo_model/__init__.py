"""Trains the embedded demo model with torch and transformers: `python -m scripts.demo_model.train`."""
