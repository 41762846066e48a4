"""One batched interface over every environment family."""
