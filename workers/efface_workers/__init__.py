"""The worker processes, which execute the work that the registry lists as pending."""
