"""One model on several machines: a second engine for rank 0, and the ranks that follow its orders."""
