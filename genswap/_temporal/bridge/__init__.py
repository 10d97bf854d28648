"""`genswap temporal`: takes a fleet's calls from Temporal, and gives them to one supervisor."""
