"""A request's life, phase by phase.

identify > resolve > admit > order > [ lease > encode > send > first output ] > relay > settle > report
                                       on failure: classify > policy: next key, next target, wait, rewrite or fail
"""
