"""The engine that holds the belief on quadrature nodes."""
