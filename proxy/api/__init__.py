"""The handlers of the model API's routes: they read request bodies and write replies."""
