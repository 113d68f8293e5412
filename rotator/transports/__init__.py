"""The transports, which send one call to a provider or a local model. `base.py` has their contract."""
