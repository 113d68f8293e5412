"""The parts of `rotator launch`."""
