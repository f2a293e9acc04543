"""Small, real programs, each suspended and resumed beside a plain run of itself."""
