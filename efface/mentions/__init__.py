"""Finding the records that name a person without being marked as about them."""
