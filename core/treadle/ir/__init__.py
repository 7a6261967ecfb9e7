"""The intermediate representation: scalar SSA values, with regions for branches and loops and no jumps."""
