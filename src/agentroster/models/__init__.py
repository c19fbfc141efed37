"""The catalog of models and prices, and the resolver: a pure function over candidates."""
