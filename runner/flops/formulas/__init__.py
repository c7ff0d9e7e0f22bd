"""FLOP formulas, by kind of work. `catalog` gathers them."""
