"""From the files that people have to records. A record that cannot be used is still one, and says why."""
