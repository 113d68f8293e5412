"""A request's life, phase by phase.

identify > resolve > admit > order > [ lease > encode > send > first output ] > relay > settle > report
                                       on failure: judge > blame > next key, next target, wait, or give up
"""
