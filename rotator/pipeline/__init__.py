"""Takes a request through its phases, from arrival to report. Start reading at `serve.py`.

identify > resolve > admit > order > [ lease > encode > send > first output ] > relay > settle > report
                                       on failure: classify > policy: next key, next target, wait, rewrite or fail
"""
