"""`wherry bench`: times servers under load."""
