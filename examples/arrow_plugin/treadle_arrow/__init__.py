"""PyArrow columns as Treadle arrays."""
