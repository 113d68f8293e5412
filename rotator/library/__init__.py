"""The library's client, its calls and what they return. `rotator.__all__` lists the public names."""
