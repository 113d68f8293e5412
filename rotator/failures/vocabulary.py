"""Lists words that are common in providers' errors. They can be stored, since none alone reveals a prompt."""

_WORDS = """
about above access account active after again allowed already also another array assistant authentication authorized
available balance been before below between billing blocked body both broke call calls cannot capacity check
client closed code completion completions configured connection contact content context could country credentials
credit credits current currently daily denied deprecated details disabled does down during each either empty enabled
ended error errors event exceed exceeded exceeds exhausted exist expected expired failed field filter first flagged
forbidden format found free from function gateway greater have high however http https image incorrect information
input inputs instead insufficient integer internal into invalid issue json keys large larger later least length less
limit limited limits list load long longer many maximum message messages method minimum minute missing model models
moderation month monthly more most must name need number object only organization other output over overloaded
parameter parameters payment permission plan please policy precondition problem project prompt provided provider
quota range rate reached reason received reduce region rejected reply request requested requests required resource
response retry revoked role safety schema second seconds server service should size some status stream string
support supported suspended system temporarily text than that there this tier time timed timeout token tokens tool
tools type unable unauthenticated unauthorized unavailable unexpected unknown unrecognized unsupported upgrade
upstream usage used user valid validation value values visit wait were when which while will with without your
"""
ERROR_WORDS = frozenset(_WORDS.split())
