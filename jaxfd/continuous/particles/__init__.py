"""The engine that holds the belief as weighted particles."""
