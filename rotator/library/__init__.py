"""The library's face: the client, its calls and what they return. `rotator.__all__` has the public names."""
