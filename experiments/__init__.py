"""Everything that is not SLS itself. Run each from the checkout's root: python -m experiments.NAME."""
