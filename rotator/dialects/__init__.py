"""Reading and writing each API's requests, replies and events. No I/O and no clock."""
