"""`wherry trace`: shows where one request's time went."""
